"""Reading an output as it grows, and checking each value that needs it as that value closes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.constraints.schemas.checks import Checks
from trimtab.constraints.schemas.reading import Node
from trimtab.constraints.schemas.shapes import UNWRITTEN
from trimtab.errors import SamplingError

_SEPARATORS = re.compile(rb"[\s,:]*+")
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_WORD = re.compile(rb"[\w.+-]++")  # A number, true, false or null.
_KINDS_BY_FIRST_BYTE = {
    **{byte: {"integer", "fraction"} for byte in b"-0123456789"},
    **{byte: {"boolean"} for byte in b"tf"},
    ord("n"): {"null"},
    ord('"'): {"string"},
    ord("["): {"array"},
    ord("{"): {"object"},
}
_MENDED_BY_MORE = ("minProperties", "contains", "minContains")


@dataclass(frozen=True)
class Watchlist:
    """The checks that a grammar leaves to whoever draws under it."""

    answer: Checks | None
    tools: Mapping[str, Checks]  # On their arguments, by name.

    def passes_as_answer(self, text: bytes) -> bool:
        return self.answer is None or JsonWatcher(self.answer).feed(text, final=True) is None


class Violation(NamedTuple):
    description: str
    start: int  # Where the value at fault begins, in bytes.
    end: int  # Where it became plain that it is.
    retry_from: list[int]  # Places from which to draw again: the nearest first, and then further back.
    repair: bytes = b""  # What would do better, from `start` on, if that is known.


@dataclass
class _Container:
    """An array or object that has not closed yet."""

    value: Any
    start: int
    nodes: list[Node]  # Its schemas that have a check further in.
    member_start: int  # Where the member before the current one ended.
    key: str | None = None  # The current member's, once it has closed.


class JsonWatcher:
    """One JSON value, as it grows. The grammar has seen to its syntax."""

    def __init__(self, checks: Checks) -> None:
        self.finished = False
        self.held_from: int | None = None  # The start of the outermost open value that is to be checked.
        self._checks = checks
        self._validator = checks.validator()
        self._text = bytearray()
        self._position = 0
        self._seen = 0  # How much of the text it took to know that the last value had closed.
        self._trusted = False
        self._open: list[_Container] = []
        self._held_depth = 0  # How many containers are around the held value,
        self._held_nodes: list[Node] = []  # and its schemas.

    @property
    def length(self) -> int:
        return len(self._text)

    def feed(self, data: bytes, *, final: bool = False, trusted: bool = False) -> Violation | None:
        """`trusted` text is not checked. After a violation, this watcher is of no more use."""
        self._text += data
        self._trusted = trusted
        try:
            return self._read(final)
        except (TimeoutError, RecursionError, ValueError) as error:
            if trusted:  # An earlier call, in a form that no grammar held it to.
                self.finished = True
                return None
            raise SamplingError(f"the constraint failed: a value could not be checked ({error})") from None

    def _read(self, final: bool) -> Violation | None:
        text = self._text
        while not self.finished:
            separators = _SEPARATORS.match(text, self._position)
            assert separators is not None
            start = separators.end()
            if start == len(text):
                break
            if text[start] in b"[{":
                self._open_container(start)
                continue
            if text[start] in b"]}" and self._open:
                self._position = self._seen = start + 1
                closed = self._open.pop()
                violation = self._close(closed.value, closed.start, closed.start)
            else:
                is_key = bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is None
                if not is_key:
                    self._begin(start)
                if (scalar := self._take_scalar(start, final)) is None:
                    break
                value = json.loads(scalar)
                violation = self._close_key(str(value), start) if is_key else self._close_scalar(value, start)
            if violation:
                return violation
        return None

    def _take_scalar(self, start: int, final: bool) -> bytes | None:
        """A string, number or word, if it has closed. Only the next character closes a number."""
        is_string = self._text[start] == ord('"')
        found = (_STRING if is_string else _WORD).match(self._text, start)
        if found is None or not (is_string or final or found.end() < len(self._text)):
            return None
        self._position = found.end()
        self._seen = found.end() if is_string else found.end() + 1
        return found[0]

    def _begin(self, start: int) -> list[Node]:
        """Holds the value that starts here if it is to be checked. Returns its schemas with a check further in."""
        kinds = _KINDS_BY_FIRST_BYTE.get(self._text[start])
        if kinds is None:
            raise ValueError("it is not JSON")
        if self.held_from is not None:
            return []
        if not self._open:
            nodes = self._checks.roots
        elif (parent := self._open[-1]).key is None:
            nodes = self._checks.of_item(parent.nodes, len(parent.value))
        else:
            nodes = self._checks.of_property(parent.nodes, parent.key)
        applying = self._checks.applying(nodes, kinds)
        if applying is None:
            self.held_from = start
            self._held_depth = len(self._open)
            self._held_nodes = nodes
        return applying or []

    def _open_container(self, start: int) -> None:
        nodes = self._begin(start)
        value: Any = [] if self._text[start] == ord("[") else {}
        self._store(value)
        self._position = start + 1
        self._open.append(_Container(value, start, nodes, start))

    def _store(self, value: Any) -> None:
        if self._open and self._open[-1].key is None:
            self._open[-1].value.append(value)
        elif self._open:
            self._open[-1].value[self._open[-1].key] = value

    def _close_key(self, name: str, start: int) -> Violation | None:
        container = self._open[-1]
        repeated = name in container.value
        container.key = name
        container.value[name] = UNWRITTEN
        if self.held_from is None or self._trusted:
            return None
        fault = "that keys differ" if repeated else self._fault()
        return self._violation(fault, start, [start + 1]) if fault else None

    def _close_scalar(self, value: Any, start: int) -> Violation | None:
        self._store(value)
        content_start = start + 1 if isinstance(value, str) else start  # A quote is never what went wrong.
        return self._close(value, start, content_start)

    def _close(self, value: Any, start: int, content_start: int) -> Violation | None:
        closes_held = self.held_from is not None and len(self._open) == self._held_depth
        if self.held_from is not None and not self._trusted:
            fault = self._fault(value)
            if fault in _MENDED_BY_MORE:
                return self._violation(fault, start, [self._position - 1, content_start])
            if fault:
                repair = (self._validator.repair(value) or "").encode(errors="replace")
                return self._violation(fault, start, [content_start])._replace(repair=repair)
        if closes_held:
            self.held_from = None
        if self._open:
            self._open[-1].key = None
            self._open[-1].member_start = self._position
        else:
            self.finished = True
        return None

    def _fault(self, closed: Any = None) -> str | None:
        """Of the held value, which is `closed` unless it is still open."""
        unfinished = [container.value for container in self._open[self._held_depth :]]
        return self._validator.first_fault(self._held_nodes, closed, unfinished)

    def _violation(self, fault: str, start: int, nearest: list[int]) -> Violation:
        """Further back are the comma before the value, the start of its container, and so on outwards."""
        held = self._open[self._held_depth :]
        further = [place for container in reversed(held) for place in (container.member_start, container.start)]
        path = "".join("[]" if each.key is None else f".{each.key[:40]}" for each in self._open).removeprefix(".")
        where = " of ".join(filter(None, [path[-150:], self._checks.label])) or "the value"
        return Violation(f"{where} keeps failing {fault}", start, self._seen, nearest + further)
