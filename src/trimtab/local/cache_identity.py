"""What decides a cached token's values, and who may use them, besides the tokens up to it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.core.callers import Caller


class Mark(NamedTuple):
    """Something that every token from `start` on depends on."""

    start: int
    value: str


@dataclass(frozen=True)
class CacheIdentity:
    """Marks by name. An adapter would be one from the first token on, and a picture one from its place."""

    marks: Mapping[str, Mark] = field(default_factory=dict)

    @classmethod
    def of(cls, caller: Caller, preamble: int) -> CacheIdentity:
        """`preamble` is how many of the prompt's first tokens hold only its leading system messages and tools."""
        return cls({"tenant": Mark(0, caller.tenant), "user": Mark(preamble, caller.user)})

    def shared_length(self, other: CacheIdentity) -> int:
        """The most tokens that the two can share: those before the first mark in which they differ."""
        length = sys.maxsize
        for name in self.marks.keys() | other.marks.keys():
            marks = [each.marks[name] for each in (self, other) if name in each.marks]
            if len(marks) == 1 or marks[0].value != marks[1].value:
                length = min(length, *(mark.start for mark in marks))
        return length
