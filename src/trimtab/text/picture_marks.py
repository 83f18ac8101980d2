"""A picture's place in a text, which is kept by a mark: a random number that no user's text can know.

So a message's content stays a string, however the chat is rearranged. Digits survive any escaping or change of case.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from trimtab.text.probes import Render

_BEFORE, _AFTER = "probed_before", "probed_after"
_MARGINS = {"<start_of_image>": "\n\n"}  # Gemma 3's processor adds it on each side, and libmtmd does not.


def new_mark() -> str:
    return str(10**29 + secrets.randbelow(9 * 10**29))


def split_at(marks: Collection[str], text: str, *, joint: str = "") -> list[str]:
    """The marks, and the texts between them. A `joint` beside a mark is dropped."""
    if not marks:
        return [text]
    beside = f"(?:{joint})?"
    return list(filter(None, re.split(f"{beside}({'|'.join(marks)}){beside}", text)))


def parts_of_content(marks: Collection[str], content: str) -> list[str]:
    """Without the newlines that joined a picture to the message's other parts."""
    return split_at(marks, content, joint="\n")


class PictureSpelling:
    """What a chat template writes for a picture among a user's parts, such as "<image>". Empty if it takes none.

    The template is given each picture as a part, since it may treat the text beside one differently. The mark follows
    as a text, and then replaces what the template wrote.
    """

    def __init__(self, render: Render) -> None:
        def written_for(*parts: dict[str, str]) -> str:
            prompt = render({"messages": [{"role": "user", "content": [_text(_BEFORE), *parts, _text(_AFTER)]}]})
            return prompt.partition(_BEFORE)[2].rpartition(_AFTER)[0]

        text = written_for({"type": "image"})
        # What parts one text from the next, as in a list that is printed, would be taken for the picture's.
        self.text = text if text.strip() and not written_for() else ""

    def render(self, run: Render, variables: Mapping[str, Any], marks: Collection[str]) -> str:
        """The prompt, with a bare mark for each picture."""
        prompt = run({**variables, "messages": [self._as_parts(each, marks) for each in variables["messages"]]})
        for mark in marks if self.text else ():
            margin = _MARGINS.get(self.text, "")
            prompt = prompt.replace(self.text + mark, margin + self.text.replace(self.text.strip(), mark) + margin)
        return prompt

    def _as_parts(self, message: Mapping[str, Any], marks: Collection[str]) -> Mapping[str, Any]:
        content = message["content"] or ""
        pieces = parts_of_content(marks, content if isinstance(content, str) else content[0]["text"])
        if not any(piece in marks for piece in pieces):
            return message
        if not self.text or message["role"] != "user":
            return {**message, "content": "".join(pieces) if isinstance(content, str) else [_text("".join(pieces))]}
        parts = [[{"type": "image"}, _text(piece)] if piece in marks else [_text(piece)] for piece in pieces]
        return {**message, "content": [part for some in parts for part in some]}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
