"""An infill template rendered as text, since a gateway has no tokenizer."""

from __future__ import annotations

import re
from collections.abc import Mapping

from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.template import PART, InfillTemplate

BREAK = "\N{ZERO WIDTH SPACE}"


def markers_of(template: InfillTemplate) -> tuple[str, ...]:
    """As they read once decoded: without the sign with which SentencePiece spells a leading space."""
    spelt = (*template.markers.values(), *template.end_tokens)
    return tuple(dict.fromkeys(marker.removeprefix("▁") or marker for marker in spelt))


def render(template: InfillTemplate, infill: Infill) -> tuple[str, list[str]]:
    """The text, and the markers in the user's own that got a BREAK, lest the upstream read them as control tokens."""
    markers = markers_of(template)
    broken: dict[str, None] = {}

    def as_text(text: str) -> str:
        for marker in markers:
            if marker in text:
                broken[marker] = None
                text = text.replace(marker, marker[0] + BREAK + marker[1:])
        return text

    def fill(layout: str, texts: Mapping[str, str]) -> str:
        def part(match: re.Match[str]) -> str:
            return (template.markers if match[0][0] == "<" else texts)[match[0][1:-1]]

        return PART.sub(part, layout)

    files = (fill(template.file_layout, {"path": as_text(path), "text": as_text(text)}) for path, text in infill.files)
    given = {"prefix": infill.prefix, "suffix": infill.suffix, **infill.names}
    texts = {name: as_text(text) for name, text in given.items()} | {"files": "".join(files)}
    return fill(template.layout_for(infill), texts), list(broken)
