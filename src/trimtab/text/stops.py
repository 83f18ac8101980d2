"""Ending a stream of text early: at a stop string, at a line indented too little, or where it repeats a suffix."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import AnyStr, Generic

_TELLING = 8  # Characters, blanks aside. Fewer, such as a closing bracket, may well belong to the completion too.
_LONGEST_REPEAT = 200
_MOST_BLANK_LINES = 3


class Patterns(Generic[AnyStr]):
    """Strings to watch for in a stream."""

    def __init__(self, patterns: Iterable[AnyStr]) -> None:
        self._sorted: list[AnyStr] = sorted(set(patterns))
        self.longest = max(map(len, self._sorted), default=0)
        self._all: set[AnyStr] = set(self._sorted)
        self._first_characters: frozenset[str | int] = frozenset(pattern[0] for pattern in self._sorted)
        self._lengths: dict[str | int, dict[int, None]] = {}  # By last character, longest first.
        for pattern in sorted(self._sorted, key=len, reverse=True):
            self._lengths.setdefault(pattern[-1], {})[len(pattern)] = None

    def may_begin_in(self, text: AnyStr) -> bool:
        return not self._first_characters.isdisjoint(text)

    def matches(self, text: AnyStr, seen: int = 0) -> Iterator[tuple[int, int]]:
        """The start and end of each match that ends after `seen`: first to end first, and the longest on a tie."""
        for end in range(seen + 1, len(text) + 1):
            for length in self._lengths.get(text[end - 1], ()):
                if length <= end and text[end - length : end] in self._all:
                    yield end - length, end

    def rests(self, text: AnyStr) -> Iterator[AnyStr]:
        """What would complete each match that the end of `text` has begun."""
        for start in self._beginnings(text):
            tail = text[start:]
            index = bisect_right(self._sorted, tail)
            while self._extends(index, tail):
                yield self._sorted[index][len(tail) :]
                index += 1

    def safe_length(self, text: AnyStr) -> int:
        """How much of `text` cannot be the start of a match that is still to end."""
        return next(self._beginnings(text), len(text))

    def _beginnings(self, text: AnyStr) -> Iterator[int]:
        for start in range(max(len(text) - self.longest + 1, 0), len(text)):
            if self._extends(bisect_right(self._sorted, text[start:]), text[start:]):
                yield start

    def _extends(self, index: int, tail: AnyStr) -> bool:
        return index < len(self._sorted) and self._sorted[index].startswith(tail)


class StopMatcher:
    """Feed text in, and get back the part that no stop can claim. Only the start of a possible stop is held."""

    def __init__(self, stops: Patterns[str], *, include: bool = False) -> None:
        self._stops = stops
        self._include = include
        self.held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_end: Callable[[str], bool] = lambda ending: True) -> str:
        """`may_end` is asked about the unreleased text that a match would leave, and can veto the match."""
        if not self.held and not self._stops.may_begin_in(text):
            return text
        seen = len(self.held)
        text = self.held + text
        for start, end in self._stops.matches(text, seen):
            ending = text[: end if self._include else start]
            if may_end(ending):
                self.held = ""
                self.matched = text[start:end]
                return ending
        safe = self._stops.safe_length(text)
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held = self.held
        self.held = ""
        return held


class IndentLimit:
    """Ends at a later line whose text starts after fewer than `least` blanks. That line's blanks stay."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._blanks: int | None = None  # None once the line has text; the first line counts as having some.
        self.reached = False

    def feed(self, text: str) -> str:
        for index, character in enumerate(text):
            if character == "\n":
                self._blanks = 0
            elif self._blanks is not None and character != "\r":
                if character not in " \t" and self._blanks < self._least:
                    self.reached = True
                    return text[:index]
                self._blanks = self._blanks + 1 if character in " \t" else None
        return text


def suffix_repeats(suffix: str) -> list[str]:
    """The suffix's first lines, as far as it takes to be telling. Blank lines before them may differ in number."""
    body = suffix.lstrip()
    lead = suffix[: len(suffix) - len(body)]
    opening = ""
    for line in body[:_LONGEST_REPEAT].splitlines(keepends=True):
        opening += line
        if _weight(opening) >= _TELLING:
            break
    opening = opening.rstrip()
    line_break = re.search(r"\r?\n", lead)
    if not opening:
        return []
    if line_break is None:
        return [lead + opening] if _weight(opening) >= _TELLING else []
    # At the start of a line and with the same indent, even a lone bracket is the suffix's.
    indented = lead.rpartition("\n")[2] + opening
    return [line_break[0] * (1 + blank_lines) + indented for blank_lines in range(_MOST_BLANK_LINES + 1)]


def _weight(text: str) -> int:
    return len("".join(text.split()))
