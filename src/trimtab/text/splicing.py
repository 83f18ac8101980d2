"""Putting back the text that an assistant wrote along with its calls, where a template has no place for it.

A turn of its own would do, but Mistral's templates then need a turn of the user's too, and move the tools to that.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence

from trimtab.text.formats.description import CallFormat
from trimtab.text.messages import Message


class Splicer:
    """While the template runs, a number before the first call's name keeps the place. It serves one rendering."""

    def __init__(self, form: CallFormat) -> None:
        self._before_name = (form.open + form.head).partition("{name}")[0].lstrip()
        self._nonce = str(10**19 + secrets.randbelow(10**19))
        self._texts: list[str] = []

    def take_texts(self, messages: Sequence[Message]) -> list[Message]:
        return [
            self._without_text(message) if "tool_calls" in message and message["content"].strip() else message
            for message in messages
        ]

    def put_texts(self, prompt: str) -> str:
        """Nothing, if the template wrote a call in another form."""
        if not self._texts:
            return prompt
        place = re.compile(rf"{re.escape(self._before_name)}{self._nonce}([0-9]{{7}})")
        spliced = place.sub(lambda found: self._texts[int(found[1])] + self._before_name, prompt)
        return "" if self._nonce in spliced else spliced

    def _without_text(self, message: Message) -> Message:
        first, *others = message["tool_calls"]
        name = f"{self._nonce}{len(self._texts):07}{first['function']['name']}"
        self._texts.append(message["content"])
        first = {**first, "function": {**first["function"], "name": name}}
        return {**message, "content": "", "tool_calls": [first, *others]}
