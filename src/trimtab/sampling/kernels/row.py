"""A row of candidates: loading it and editing it."""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, block_maximum, lanes_at_least, prefetch_block
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import Array, Row, floats, integers

LARGEST = float(np.finfo(np.float32).max)
MASKED = np.float32(-np.inf)
_BLOCKS_AHEAD = 6


@kernel
def logits_of(row: Row) -> Array:
    return floats(row.logits, row.count)


@kernel
def maxima_of(row: Row) -> Array:
    return floats(row.maxima, (row.count + BLOCK - 1) // BLOCK)


@kernel
def token_at(row: Row, index: int) -> int:
    return int(integers(row.ids, row.count)[index]) if row.listed else index


@kernel
def index_of(row: Row, token: int) -> int:
    """Where a token is among the candidates, or -1."""
    if not row.listed:
        return token
    ids = integers(row.ids, row.count)
    low = 0
    high = row.count
    while low < high:
        middle = (low + high) // 2
        if ids[middle] < token:
            low = middle + 1
        else:
            high = middle
    return low if low < row.count and ids[low] == token else -1


@kernel
def _maximum(logits: Array, start: int) -> np.float32:
    best: np.float32 = MASKED
    if start + BLOCK <= len(logits):
        best = block_maximum(logits, start)
    else:
        for value in logits[start:]:
            if math.isnan(value):
                return np.float32(np.nan)
            best = value if value > best else best
    return best


@kernel
def reaching(logits: Array, start: int, floor: np.float32) -> np.uint64:
    """A bit for each of the LANES logits from `start` that is at least `floor`."""
    bits = np.uint64(0)
    if start + LANES <= len(logits):
        bits = lanes_at_least(logits, start, floor)
    else:
        for lane, value in enumerate(logits[start:]):
            bits |= np.uint64(value >= floor) << np.uint64(lane)
    return bits


@kernel
def scan(row: Row) -> None:
    """Take each block's maximum, and the row's. `top` is NaN if any logit is."""
    logits = logits_of(row)
    maxima = maxima_of(row)
    top = MASKED
    has_nan = False
    for block in range(len(maxima)):
        if row.prefetches:
            prefetch_block(row.logits + 4 * BLOCK * (block + _BLOCKS_AHEAD))
        best = _maximum(logits, block * BLOCK)
        maxima[block] = best
        has_nan |= math.isnan(best)
        top = best if best > top else top
    row.top = np.nan if has_nan else top
    row.edited = False


@kernel
def load(row: Row, address: int, count: int, prefetches: bool) -> None:
    row.logits = address
    row.count = count
    row.listed = False
    row.scale = 1.0
    row.nucleus = 1.0
    row.prefetches = prefetches
    scan(row)
    row.prefetches = False


@kernel
def refresh_maxima(row: Row) -> None:
    """Bring the maxima up to date after edits, reading only the blocks that changed."""
    if row.edited:
        logits = logits_of(row)
        maxima = maxima_of(row)
        top = MASKED
        for block in range(len(maxima)):
            if math.isnan(maxima[block]):
                maxima[block] = _maximum(logits, block * BLOCK)
            top = maxima[block] if maxima[block] > top else top
        row.top = top
        row.edited = False


@kernel
def writable(row: Row) -> Array:
    """The logits, copied first if they are still the caller's."""
    own = floats(row.own, row.count)
    if row.logits != row.own:
        given = logits_of(row)
        for index in range(len(own)):
            own[index] = given[index]
        row.logits = row.own
    return own


@kernel
def saturate(value: float) -> np.float32:
    """Round to float32 without overflow, so that only a mask ever removes a token."""
    capped = LARGEST if value > LARGEST else value
    return np.float32(-LARGEST if capped < -LARGEST else capped)


@kernel
def put(row: Row, index: int, value: np.float32) -> None:
    """Change one entry of a row that is already `writable`."""
    logits = logits_of(row)
    maxima = maxima_of(row)
    block = index // BLOCK
    if max(logits[index], value) >= maxima[block]:
        maxima[block] = np.nan
        row.edited = True
    logits[index] = value


@kernel
def mask(row: Row, token: int) -> None:
    index = index_of(row, token)
    if index >= 0:
        put(row, index, MASKED)


@kernel
def add(row: Row, token: int, amount: float) -> None:
    """Add to a token's true logit, unless it is gone."""
    logits = logits_of(row)
    index = index_of(row, token)
    if index >= 0 and logits[index] != MASKED:
        put(row, index, saturate(logits[index] + amount / row.scale))


@kernel
def count_alive(row: Row) -> int:
    """How many candidates are not masked."""
    logits = logits_of(row)
    count = np.int32(0)
    for index in range(len(logits)):
        # In 32 bits, so that a vector holds as many counts as logits.
        count = np.int32(count + np.int32(logits[index] != MASKED))
    return int(count)
