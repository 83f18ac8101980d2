"""The noise of a draw, which depends only on the seed, choice, stage, position and token id.

Users store seeds, so this definition never changes.

Each token gets an independent Exp(1) number, and the least `noise / probability` wins. The numbers are made
in groups of 256 ids, least first: the least of 256 is Exp(1) / 256, it belongs to a uniformly chosen leader,
and each other token exceeds it by a fresh Exp(1), because the exponential has no memory.
"""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

GROUP = 256

# SplitMix64's constants.
GOLDEN = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

# What a number is for. Its counter is 4 × index + purpose.
EXCESS = 0
LEAST = 1
COIN = 2


def stream_key(seed: int, choice: int, stage: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{choice}/{stage}".encode(), digest_size=8).digest(), "little")


def exponentials(key: int, position: int, tokens: NDArray[np.int64]) -> NDArray[np.float64]:
    key = _position_key(key, position)
    group = _hash(key, 4 * (tokens // GROUP) + LEAST)
    leads = (group % np.uint64(GROUP)).astype(np.int64) == tokens % GROUP
    excess = np.where(leads, 0.0, _uniform(_hash(key, 4 * tokens + EXCESS)))
    values: NDArray[np.float64] = -np.log1p(-_uniform(group)) / GROUP - np.log1p(-excess)
    return values


def coin(key: int, position: int) -> float:
    """A uniform number for a step that acts by chance."""
    return float(_uniform(_hash(_position_key(key, position), [COIN]))[0])


def _position_key(key: int, position: int) -> int:
    return int(_hash(key, [position])[0])


def _hash(key: int, counters: ArrayLike) -> NDArray[np.uint64]:
    bits = np.uint64(key) + np.uint64(GOLDEN) * (np.asarray(counters).astype(np.uint64) + np.uint64(1))
    for shift, multiplier in zip((30, 27), MULTIPLIERS, strict=True):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    return bits ^ bits >> np.uint64(31)


def _uniform(bits: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Strictly between 0 and 1."""
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
