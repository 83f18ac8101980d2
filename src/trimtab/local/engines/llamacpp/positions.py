"""The positions that llama.cpp gives a slot's tokens. After a picture under M-RoPE, they lag behind the indices."""

from __future__ import annotations

from typing import NamedTuple

from trimtab.local.engines.vision import PlacedTile


class _Span(NamedTuple):
    start: int
    end: int
    advance: int


class Positions:
    def __init__(self, slots: int) -> None:
        self._tiles: list[list[_Span]] = [[] for _ in range(slots)]

    def at(self, slot: int, index: int) -> int:
        """Of a token that is in no tile, or opens one."""
        return index - sum(end - start - advance for start, end, advance in self._tiles[slot] if end <= index)

    def outside_tiles(self, slot: int, length: int) -> int:
        """The nearest length at or before this one. A tile's cells share positions, or depend on later ones."""
        return next((start for start, end, _ in self._tiles[slot] if start < length < end), length)

    def add(self, slot: int, placed: PlacedTile) -> None:
        self.truncate(slot, placed.start)
        self._tiles[slot].append(_Span(placed.start, placed.end, placed.tile.advance))

    def truncate(self, slot: int, length: int) -> None:
        self._tiles[slot] = [span for span in self._tiles[slot] if span.start < length]

    def copy(self, source: int, target: int) -> None:
        self._tiles[target] = self._tiles[source].copy()
