"""Reading an output as it grows, and checking each value that needs it as that value closes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from trimtab.constraints.schemas.reading import Node
from trimtab.constraints.schemas.validation import UNWRITTEN
from trimtab.errors import SamplingError

if TYPE_CHECKING:
    from trimtab.constraints.schemas.checks import Checks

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
    """Where a grammar's output holds JSON, each with its checks if it has any."""

    answer: Checks | None  # For JSON that is the whole output.
    by_lead: Mapping[bytes, Checks | None]  # For JSON that follows some text, as a tool's arguments do its name.


class Violation(NamedTuple):
    description: str
    start: int  # Where the value at fault begins, in bytes.
    retry_from: list[int]  # Places from which to draw again: the nearest first, and then further back.


@dataclass
class _Container:
    """An array or object that has not closed yet."""

    value: Any
    start: int
    nodes: list[Node]  # Its schemas that have a check further in.
    member_start: int  # Where the member before the current one ended.
    key: str | None = None  # The current member's, once it has closed.


class _NotJsonError(Exception):
    pass


class Watcher:
    """Give `read` the whole output each time. The grammar has seen to its syntax.

    The first `trusted` bytes have passed already, and are read without checks.
    """

    def __init__(self, watchlist: Watchlist, trusted: int = 0) -> None:
        self._watchlist = watchlist
        self._trusted = trusted
        leads = sorted(watchlist.by_lead, key=len, reverse=True)
        self._leads = re.compile(b"|".join(map(re.escape, leads)) or b"(?!)")
        self._longest_lead = max(map(len, leads), default=0)
        self._may_be_answer = watchlist.answer is not None
        self._reader: _JsonReader | None = None
        self._position = 0

    @property
    def held_from(self) -> int | None:
        """Where the text begins that may yet be taken back."""
        if self._may_be_answer:
            return 0
        return self._reader.held_from if self._reader else None

    def read(self, text: bytes, *, final: bool = False) -> Violation | None:
        """After a violation, this watcher is of no further use."""
        if self._may_be_answer:
            if not final and any(lead.startswith(text) for lead in self._watchlist.by_lead):
                return None
            self._may_be_answer = False
            if not self._leads.match(text):
                self._reader = _JsonReader(self._watchlist.answer, 0, self._trusted)
        while self._reader or self._find_lead(text):
            assert self._reader is not None
            try:
                violation = self._reader.read(text, final)
            except _NotJsonError:  # Such as the marker that opens a call.
                self._reader = None
                continue
            except (TimeoutError, RecursionError, ValueError) as error:
                raise SamplingError(f"the constraint failed: a value is too hard to check ({error})") from None
            if violation or not self._reader.finished:
                return violation
            self._position = self._reader.position
            self._reader = None
        return None

    def _find_lead(self, text: bytes) -> bool:
        if found := self._leads.search(text, self._position):
            self._position = found.end()
            self._reader = _JsonReader(self._watchlist.by_lead[found[0]], found.end(), self._trusted)
            return True
        self._position = max(self._position, len(text) - self._longest_lead)
        return False


class _JsonReader:
    """One JSON value, from `position` on."""

    def __init__(self, checks: Checks | None, position: int, trusted: int) -> None:
        self.position = position
        self.finished = False
        self.held_from: int | None = None  # The start of the outermost open value that is to be checked.
        self._checks = checks
        self._validator = checks.validator() if checks else None
        self._trusted = trusted
        self._open: list[_Container] = []
        self._held_depth = 0  # How many containers are around the held value,
        self._held_nodes: list[Node] = []  # and its schemas.

    def read(self, text: bytes, final: bool) -> Violation | None:
        while not self.finished:
            separators = _SEPARATORS.match(text, self.position)
            assert separators is not None
            start = separators.end()
            if start == len(text):
                break
            if text[start] in b"]}" and self._open:
                self.position = start + 1
                closed = self._open.pop()
                violation = self._close(closed.value, closed.start, closed.start, self.position)
            elif text[start] in b"[{":
                self._open_container(text[start], start)
                continue
            else:
                is_key = bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is None
                if not is_key:
                    self._begin(text[start], start)
                if (scalar := _scalar_at(text, start, final)) is None:
                    break
                value, self.position, seen = scalar
                violation = self._close_key(value, start) if is_key else self._close_scalar(value, start, seen)
            if violation:
                return violation
        return None

    def _begin(self, first_byte: int, start: int) -> list[Node]:
        """Holds the value that starts here if it is to be checked. Returns its schemas with a check further in."""
        if first_byte not in _KINDS_BY_FIRST_BYTE:
            raise _NotJsonError
        if self._checks is None or self.held_from is not None:
            return []
        if not self._open:
            nodes = self._checks.roots
        elif (parent := self._open[-1]).key is None:
            nodes = self._checks.of_item(parent.nodes, len(parent.value))
        else:
            nodes = self._checks.of_property(parent.nodes, parent.key)
        applying = self._checks.applying(nodes, _KINDS_BY_FIRST_BYTE[first_byte])
        if applying is None:
            self.held_from = start
            self._held_depth = len(self._open)
            self._held_nodes = nodes
        return applying or []

    def _open_container(self, first_byte: int, start: int) -> None:
        nodes = self._begin(first_byte, start)
        value: Any = [] if first_byte == ord("[") else {}
        self._store(value)
        self.position = start + 1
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
        if self.held_from is None or self.position <= self._trusted:
            return None
        fault = "that keys differ" if repeated else self._fault_so_far()
        return self._violation(fault, start, [start + 1]) if fault else None

    def _close_scalar(self, value: Any, start: int, seen: int) -> Violation | None:
        self._store(value)
        content_start = start + 1 if isinstance(value, str) else start  # A quote is never what went wrong.
        return self._close(value, start, content_start, seen)

    def _close(self, value: Any, start: int, content_start: int, seen: int) -> Violation | None:
        """`seen` is how much of the text it took to know that the value has closed."""
        closes_held = self.held_from is not None and len(self._open) == self._held_depth
        if self.held_from is not None and seen > self._trusted:
            fault = self._fault_of(value) if closes_held else self._fault_so_far()
            if fault in _MENDED_BY_MORE:
                return self._violation(fault, start, [self.position - 1, content_start])
            if fault:
                return self._violation(fault, start, [content_start])
        if closes_held:
            self.held_from = None
        if self._open:
            self._open[-1].key = None
            self._open[-1].member_start = self.position
        else:
            self.finished = True
        return None

    def _fault_of(self, value: Any) -> str | None:
        assert self._validator is not None
        return next(filter(None, (self._validator.fault(node, value) for node in self._held_nodes)), None)

    def _fault_so_far(self) -> str | None:
        assert self._validator is not None
        unfinished = [container.value for container in self._open[self._held_depth :]]
        faults = (self._validator.fault_so_far(node, unfinished) for node in self._held_nodes)
        return next(filter(None, faults), None)

    def _violation(self, fault: str, start: int, nearest: list[int]) -> Violation:
        """Further back are the comma before the value, the start of its container, and so on outwards."""
        held = self._open[self._held_depth :]
        further = [place for container in reversed(held) for place in (container.member_start, container.start)]
        path = "".join("[]" if each.key is None else f".{each.key[:40]}" for each in self._open).removeprefix(".")
        assert self._checks is not None
        where = " of ".join(filter(None, [path[-150:], self._checks.label])) or "the value"
        return Violation(f"{where} keeps failing {fault}", start, nearest + further)


def _scalar_at(text: bytes, start: int, final: bool) -> tuple[Any, int, int] | None:
    """A string, number or word that has closed; its end; and how much of the text it took to know that."""
    is_string = text[start] == ord('"')
    found = (_STRING if is_string else _WORD).match(text, start)
    if found is None and not is_string:
        raise _NotJsonError
    if found is None or not (is_string or final or found.end() < len(text)):
        return None
    try:
        value = json.loads(found[0])
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise _NotJsonError from None
    return value, found.end(), found.end() if is_string else found.end() + 1
