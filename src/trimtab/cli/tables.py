"""Plain tables and lines, which a terminal and a script can both read."""

from __future__ import annotations

from collections.abc import Sequence


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable(line: str) -> str:
    """A server's words, or a recording's, must not drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in line)
