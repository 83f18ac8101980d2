"""Building an infill prompt as token ids, so that a marker typed in the user's code stays text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from trimtab.errors import ContextLengthError, RequestError
from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.registry import marker_id
from trimtab.text.infill.template import PART, InfillTemplate
from trimtab.text.tokenizer import Tokenizer


class InfillPrompt(NamedTuple):
    tokens: list[int]
    prefix: range  # The place in `tokens` of the text before the cursor.
    trimmed: str  # What was left out to fit, in words; empty if nothing was.


class InfillBuilder:
    """A template, bound to one vocabulary."""

    def __init__(self, template: InfillTemplate, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        found = {marker: marker_id(tokenizer, marker) for marker in (*template.markers.values(), *template.end_tokens)}
        self._ids = {marker: token for marker, token in found.items() if token is not None}
        if missing := [marker for marker in template.markers_in(template.layout) if marker not in self._ids]:
            raise RequestError(
                f"the infill template {template.name} needs {', '.join(missing)} as single tokens, "
                "which this model's vocabulary lacks"
            )
        # No marker belongs in a completion, so each one ends it.
        self.end_tokens = tuple(self._ids.values())
        if not all(
            marker in self._ids for marker in template.markers_in(template.project_layout, template.file_layout)
        ):
            plain = InfillTemplate.model_fields["file_layout"].default
            self._template = template.model_copy(update={"project_layout": None, "file_layout": plain})

    def build(self, infill: Infill, room: int) -> InfillPrompt:
        """At most `room` tokens. Other files go first, then whatever is farthest from the cursor."""
        layout = self._template.layout_for(infill)
        names = infill.names
        reach = room * self._tokenizer.longest_piece  # No more characters than this can fit.
        whole_prefix = self._encode(infill.prefix[-reach:], spaced=self._template.prefix_space and not infill.files)
        whole_suffix = self._encode(infill.suffix[:reach])
        free = room - len(self._tokenizer.start(self._fill(layout, names, {"prefix": [], "suffix": [], "files": []})))
        if free <= 0:
            raise ContextLengthError("the context is too small for the infill markers")

        suffix = whole_suffix[: max(free // 4, free - len(whole_prefix))]
        excess = max(len(whole_prefix) + len(suffix) - free, 0)
        stride = max(free // 16, 1)  # Cutting in strides keeps the start, and so the cache, from key to key.
        prefix = whole_prefix[math.ceil(excess / stride) * stride :]
        free -= len(prefix) + len(suffix)

        kept: list[list[int]] = []
        for path, text in reversed(infill.files):
            tokens = self._fill(self._template.file_layout, {"path": path, "text": text[:reach]}, {})
            if (free := free - len(tokens)) < 0:
                break
            kept.append(tokens)
        files = [token for tokens in reversed(kept) for token in tokens]

        cuts = {
            "of the other files": len(infill.files) - len(kept),
            "tokens from the start of the prefix": len(whole_prefix) - len(prefix),
            "tokens from the end of the suffix": len(whole_suffix) - len(suffix),
        }
        encoded = {"prefix": prefix, "suffix": suffix, "files": files}
        tokens = self._tokenizer.start(self._fill(layout, names, encoded))
        prefix_end = len(tokens) - len(self._fill(layout.partition("{prefix}")[2], names, encoded))
        trimmed = ", ".join(f"{count} {what}" for what, count in cuts.items() if count)
        if max(len(infill.prefix), len(infill.suffix)) > reach:  # What lies beyond was not counted.
            trimmed = f"at least {trimmed}"
        return InfillPrompt(tokens, range(prefix_end - len(prefix), prefix_end), trimmed)

    def _encode(self, text: str, *, spaced: bool = False) -> list[int]:
        tokenizer = self._tokenizer
        return tokenizer.avoiding(
            tokenizer.encode(text) if spaced else tokenizer.encode_unspaced(text), self.end_tokens
        )

    def _fill(self, layout: str, texts: Mapping[str, str], encoded: Mapping[str, list[int]]) -> list[int]:
        tokens: list[int] = []
        text = ""  # Neighbouring texts are encoded as one, as they were in training.
        for index, part in enumerate(PART.split(layout)):
            name = part[1:-1]
            if index % 2 == 0:
                text += part
            elif part[0] == "{" and name in texts:
                text += texts[name]
            else:
                tokens += self._encode(text)
                tokens += [self._ids[self._template.markers[name]]] if part[0] == "<" else encoded[name]
                text = ""
        return tokens + self._encode(text)
