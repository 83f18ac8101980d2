"""Counting the cells of a pool, in which a copy shares the cells of its source."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


class SharedCells:
    """Only a prefix is ever shared, so a slot adds to some others just what the closest of them lacks."""

    def __init__(self, slots: int) -> None:
        self._shared = np.zeros((slots, slots), np.int64)  # How many first cells each two slots have in common.

    def truncate(self, slot: int, length: int) -> None:
        self._set(slot, np.minimum(self._shared[slot], length))

    def copy(self, source: int, target: int, length: int) -> None:
        shared = self._shared[source].copy()
        shared[source] = length
        self._set(target, shared)

    def counted_twice(self, slots: Sequence[int]) -> int:
        """By the sum of these slots' lengths."""
        with_earlier = np.tril(self._shared[np.ix_(slots, slots)], -1)
        return int(with_earlier.max(axis=1, initial=0).sum())

    def _set(self, slot: int, shared: np.ndarray) -> None:
        self._shared[slot] = shared
        self._shared[:, slot] = shared
