"""A position in text that is still arriving.

A parser built on it is a generator that yields whenever it needs more text. It never learns where the text was
split, so it reads a stream as it would read the whole.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from trimtab.text.formats.description import ATOM
from trimtab.text.stops import Patterns

T = TypeVar("T")
Parsing: TypeAlias = Generator[None, None, T]
BLANKS = re.compile(r"[ \t\r\n]*")


@lru_cache(maxsize=1024)
def atoms_of(text: str) -> tuple[str, ...]:
    """Its markers, words and signs, without the blanks between them."""
    return tuple(atom for atom in ATOM.findall(text) if not atom.isspace())


class TextCursor:
    """A `take` that fails leaves `position` where it was. A saved position is good until the next `commit`."""

    def __init__(self) -> None:
        self.text = ""  # What has arrived and is not committed.
        self.position = 0
        self.committed = 0  # Characters, since the start.
        self.ended = False  # No more text will come.

    @property
    def unread(self) -> str:
        return self.text[self.position :]

    def commit(self) -> str:
        """Give up the right to go back, and return what was read since the last time."""
        read = self.text[: self.position]
        self.text = self.unread
        self.committed += self.position
        self.position = 0
        return read

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def take_while(self, characters: re.Pattern[str]) -> Parsing[str]:
        """`characters` matches a run of any length."""
        start = self.position
        while (yield from self.peek()):
            self.advance(characters)
            if self.position < len(self.text):
                break
        return self.text[start : self.position]

    def advance(self, characters: re.Pattern[str]) -> None:
        """Like `take_while`, but only as far as the text has come."""
        if run := characters.match(self.text, self.position):
            self.position = run.end()

    def take_exactly(self, expected: str, *, or_end: bool = False) -> Parsing[bool]:
        """With `or_end`, text that ends on the way counts too."""
        while len(self.text) - self.position < len(expected) and expected.startswith(self.unread):
            if self.ended:
                if or_end:
                    self.position = len(self.text)
                return or_end
            yield
        if not self.text.startswith(expected, self.position):
            return False
        self.position += len(expected)
        return True

    def take(self, expected: str, *, or_end: bool = False) -> Parsing[bool]:
        """With any blanks, or none, before each of its atoms."""
        start = self.position
        for atom in atoms_of(expected):
            yield from self.take_while(BLANKS)
            if not (yield from self.take_exactly(atom, or_end=or_end)):
                self.position = start
                return False
        return True

    def stream_until(self, closers: Patterns[str], emit: Callable[[str], None]) -> Parsing[str | None]:
        """Commit and emit the text before the first closer, as it comes. Returns that closer, which stays unread."""
        self.commit()
        while True:
            if match := next(closers.matches(self.text), None):
                self.position, end = match
                closer = self.text[self.position : end]
                emit(self.commit())
                return closer
            self.position = len(self.text) if self.ended else closers.safe_length(self.text)
            emit(self.commit())
            if self.ended:
                return None
            yield
