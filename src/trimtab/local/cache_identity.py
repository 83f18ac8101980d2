"""What decides a cached token's values, and who may use them, besides the tokens up to it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.core.request import Request
from trimtab.local.engines.vision import PlacedTile


class Mark(NamedTuple):
    """Something that every token from `start` on depends on."""

    start: int
    value: str


@dataclass(frozen=True)
class CacheIdentity:
    """Marks by name."""

    marks: Mapping[str, Mark] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request, preamble: int, tiles: Sequence[PlacedTile]) -> CacheIdentity:
        """`preamble` is how many of the prompt's first tokens hold only its leading system messages and tools."""
        marks = {
            "tenant": Mark(0, request.caller.tenant),
            "adapter": Mark(0, repr(request.adapter)),
            "user": Mark(preamble, request.caller.user),
        }
        return cls(marks | {f"tile at {placed.start}": Mark(placed.start, placed.picture.name) for placed in tiles})

    def shared_length(self, other: CacheIdentity) -> int:
        """The most tokens that the two can share: those before the first mark in which they differ."""
        length = sys.maxsize
        for name in self.marks.keys() | other.marks.keys():
            marks = [each.marks[name] for each in (self, other) if name in each.marks]
            if len(marks) == 1 or marks[0].value != marks[1].value:
                length = min(length, *(mark.start for mark in marks))
        return length
