"""Saved copies of the part of a slot's cache that cannot be cut back: a recurrent state, or a sliding window."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MOST_BYTES = 2**30  # For as many slots as can be busy at once.
MOST_PER_SLOT = 8
_LEAST_PER_SLOT = 2  # However large they are: one for a chat's next turn, and one for rewinding within a reply.


class Checkpoint(NamedTuple):
    length: int  # How many tokens the slot held.
    state: NDArray[np.uint8]


class Checkpoints:
    """For each slot, the shortest first. They never change, so slots may share them."""

    def __init__(self, slots: int) -> None:
        self._saved: defaultdict[int, list[Checkpoint]] = defaultdict(list)
        self._slots = slots

    def latest(self, slot: int) -> Checkpoint | None:
        return self._saved[slot][-1] if self._saved[slot] else None

    def longest_within(self, slot: int, length: int) -> int:
        return max((each.length for each in self._saved[slot] if each.length <= length), default=0)

    def add(self, slot: int, checkpoint: Checkpoint) -> None:
        saved = self._saved[slot]
        saved.append(checkpoint)
        while len(saved) > most_kept(checkpoint.state.nbytes, self._slots):
            del saved[_least_missed([each.length for each in saved])]

    def drop_after(self, slot: int, length: int) -> None:
        self._saved[slot] = [each for each in self._saved[slot] if each.length <= length]

    def copy(self, source: int, target: int) -> None:
        self._saved[target] = self._saved[source].copy()


def most_kept(size: int, slots: int) -> int:
    """For each slot, of checkpoints of so many bytes."""
    return max(_LEAST_PER_SLOT, min(MOST_PER_SLOT, MOST_BYTES // slots // max(size, 1)))


def _least_missed(lengths: list[int]) -> int:
    """The one that leaves the smallest gap for its distance from the end, near which most prompts branch off."""
    bounds = [0, *lengths]

    def loss(index: int) -> float:
        return (bounds[index + 2] - bounds[index]) / (lengths[-1] - lengths[index])

    return min(range(len(lengths) - 1), key=loss)
