"""Reading tool calls out of a stream of text, in the forms of Hermes and Qwen, Llama 3, and Mistral."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.text import tagged_calls
from trimtab.text.stops import Patterns
from trimtab.text.tools import NAME

_OPENERS = ("<tool_call>", "<|python_tag|>", "[TOOL_CALLS]")
MARKERS = (*_OPENERS, "</tool_call>", "[CALL_ID]", "[ARGS]")  # The parser must see even control tokens among these.
_OPENER_PATTERNS, _CLOSER = Patterns(_OPENERS), "</tool_call>"
_BLANKS = " \t\r\n"
_GAP, _BRACE = f"[{_BLANKS}]*", rf"[{_BLANKS}\[]*\{{[{_BLANKS}]*"
_HEAD = re.compile(
    rf'{_BRACE}(?:"type"{_GAP}:{_GAP}"function"{_GAP},{_GAP})?"name"{_GAP}:{_GAP}"({NAME})"{_GAP},{_GAP}'
    rf'"(?:arguments|parameters)"{_GAP}:{_GAP}(?=\{{)'
)
_NAMED_HEAD = re.compile(rf"{_GAP}({NAME})(?:\[CALL_ID\]{NAME})?\[ARGS\]{_GAP}(?=\{{)")
_PARTIAL_NAMED_HEAD = re.compile(rf"{_GAP}(?:{NAME})?(?:\[CALL_ID\](?:{NAME})?)?(?:\[[A-Z_]{{0,7}}\]?{_GAP})?")
_FIRST_KEY = re.compile(rf'{_BRACE}"([^"]*)"')
_BETWEEN_CALLS = re.compile(rf"(?:[{_BLANKS},;\]]|{_CLOSER})*")


@dataclass(frozen=True)
class CallDelta:
    """More of one call. The first piece has its id and name, and the pieces of `arguments` join into JSON."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class _Brackets:
    """Finds where a JSON object ends, reading each character once."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._escaped = depth, False, False

    def end_in(self, text: str) -> int | None:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return index + 1
        return None


class CallParser:
    """Feed text in; get back content and calls. Whatever turns out not to be a call comes back as content."""

    def __init__(self, functions: Mapping[str, Mapping[str, Any]], *, parallel: bool = True) -> None:
        self._functions, self._parallel = functions, parallel
        self._state: Callable[[], bool] = self._head  # Llama 3's calls have no opener, but start the reply.
        self._buffer = self._opener = ""
        self._brackets, self._scanned, self._wrapped = _Brackets(), 0, False
        self._content: list[str] = []
        self._deltas: list[CallDelta] = []
        self.count = 0
        self.done = False  # The one call allowed is complete.

    @property
    def cut_short(self) -> bool:
        return self._state == self._arguments or (self._state == self._head and bool(self._opener))

    def feed(self, text: str) -> tuple[str, list[CallDelta]]:
        self._buffer += text
        while self._buffer and not self.done and self._state():
            pass
        content, deltas, self._content, self._deltas = "".join(self._content), self._deltas, [], []
        return content, deltas

    def flush(self) -> str:
        """Text that was held in case it became a call."""
        if self._state == self._head:
            return self._opener + self._buffer
        return self._buffer if self._state == self._text else ""

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    # Each state reads from the buffer, and returns whether it changed state.

    def _text(self) -> bool:
        if match := next(_OPENER_PATTERNS.matches(self._buffer), None):
            start, end = match
            self._content.append(self._take(start))
            return self._expect_head(self._take(end - start))
        self._content.append(self._take(_OPENER_PATTERNS.safe_length(self._buffer)))
        return False

    def _expect_head(self, opener: str) -> bool:
        self._state, self._opener, self._brackets, self._scanned = self._head, opener, _Brackets(), 0
        return True

    def _head(self) -> bool:
        buffer, named = self._buffer, self._opener == "[TOOL_CALLS]"
        wrapped = _HEAD.match(buffer)
        if head := wrapped or (named and _NAMED_HEAD.match(buffer)):
            if head[1] not in self._functions:
                return self._give_back()
            self._take(head.end())
            self._begin(head[1])
            self._state, self._brackets, self._wrapped = self._arguments, _Brackets(), bool(wrapped)
            return True
        body = buffer.lstrip(_BLANKS + "[")
        if not body or (named and _PARTIAL_NAMED_HEAD.fullmatch(buffer)):
            return False
        if self._opener == "<tool_call>" and tagged_calls.START.startswith(body[: len(tagged_calls.START)]):
            return self._tagged(len(buffer) - len(body))
        key = _FIRST_KEY.match(buffer)
        if body[0] != "{" or (key and key[1] not in ("name", "type", "arguments", "parameters", "id")):
            return self._give_back()
        end = self._brackets.end_in(buffer[self._scanned :])
        if end is None:
            self._scanned = len(buffer)
            return False
        end += self._scanned
        return self._whole_call(lambda: json.loads(buffer[len(buffer) - len(body) : end]), end)

    def _tagged(self, start: int) -> bool:
        found = self._buffer.find(tagged_calls.END, max(self._scanned - len(tagged_calls.END), 0))
        if found < 0:
            self._scanned = len(self._buffer)
            return False
        end = found + len(tagged_calls.END)
        return self._whole_call(lambda: tagged_calls.read_tagged(self._buffer[start:end], self._functions), end)

    def _whole_call(self, read: Callable[[], dict[str, Any] | None], length: int) -> bool:
        """A call in tags, with its keys in another order, or with a string for arguments, cannot stream."""
        try:
            call = read() or {}
            arguments = call.get("arguments", call.get("parameters", {} if self._opener else None))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, RecursionError):
            return self._give_back()
        name = call.get("name")
        if not isinstance(name, str) or name not in self._functions or not isinstance(arguments, dict):
            return self._give_back()
        self._take(length)
        self._begin(name, text)
        self._state, self.done = self._between, not self._parallel
        return True

    def _give_back(self) -> bool:
        self._content.append(self._opener)
        self._state, self._opener = self._text, ""
        return True

    def _begin(self, name: str, arguments: str = "") -> None:
        # Nine letters and digits, since Mistral's templates refuse any other id.
        identity = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._deltas.append(CallDelta(self.count, arguments, identity, name))
        self.count += 1

    def _arguments(self) -> bool:
        end = self._brackets.end_in(self._buffer)
        self._deltas.append(CallDelta(self.count - 1, self._take(end or len(self._buffer))))
        if end is not None:
            self._state, self._brackets = self._rest_of_call if self._wrapped else self._between, _Brackets(1)
            self.done = not self._parallel
        return end is not None

    def _rest_of_call(self) -> bool:
        end = self._brackets.end_in(self._buffer)
        self._take(end or len(self._buffer))
        self._state = self._rest_of_call if end is None else self._between
        return end is not None

    def _between(self) -> bool:
        skipped = _BETWEEN_CALLS.match(self._buffer)
        self._take(skipped.end() if skipped else 0)
        if _CLOSER.startswith(self._buffer):
            return False
        return self._expect_head("")
