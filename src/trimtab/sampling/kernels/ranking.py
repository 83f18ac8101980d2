"""Keeping the best candidates without sorting them.

Tokens rank by logit, then by lower id, and candidates are stored by id. So any prefix of the ranking is
a cut: every logit above a floor, and the first so many that equal it.
"""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, lowest_bit
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import BINS, Array, Row, doubles, floats, int64, integers
from trimtab.sampling.kernels.row import LARGEST, MASKED, logits_of, maxima_of, reaching, saturate, scan

ALL = int64(2**62)  # As a number of ties.
LOWEST = np.float32(-LARGEST)  # As a floor, it keeps all that is not masked.
_PROBES = 2048  # How many logits are looked at to guess where a cut lies.


@kernel
def collect(row: Row, floor: np.float32, ties: int, logits_to: int, ids_to: int) -> int:
    """Copy a cut's logits and ids to two addresses, which may be the row's own. Skips blocks below the floor."""
    logits = logits_of(row)
    ids = integers(row.ids, row.count)
    listed = row.listed
    kept = 0
    new_logits = floats(logits_to, row.count)
    new_ids = integers(ids_to, row.count)
    for block, best in enumerate(maxima_of(row)):
        if best >= floor:
            for start in range(block * BLOCK, min((block + 1) * BLOCK, len(logits)), LANES):
                bits = reaching(logits, start, floor)
                while bits:
                    index = np.uint64(start + lowest_bit(bits))
                    bits &= bits - np.uint64(1)
                    if logits[index] == floor:
                        ties -= 1
                        if ties < 0:
                            continue
                    new_logits[np.uint64(kept)] = logits[index]
                    new_ids[np.uint64(kept)] = ids[index] if listed else np.int32(index)
                    kept += 1
    return kept


@kernel
def keep(row: Row, floor: np.float32, ties: int) -> None:
    row.count = collect(row, floor, ties, row.own, row.ids)
    row.logits = row.own
    row.listed = True
    scan(row)


@kernel
def logits_from(row: Row, floor: np.float32) -> Array:
    """The logits that reach a floor, in scratch space."""
    return floats(row.scores, collect(row, floor, ALL, row.scores, row.spare))


@kernel
def _extremes(scores: Array) -> tuple[np.float32, np.float32]:
    low = high = scores[0]
    for score in scores:
        low = score if score < low else low
        high = score if score > high else high
    return low, high


@kernel
def cut_by_weight(row: Row, scores: Array, target: float) -> tuple[np.float32, int]:
    """The shortest prefix of the best scores whose `row.weights` reach `target`, or else all. Destroys both.

    Each round spreads the weights over a histogram, and goes on with the one bin where the sum crosses.
    """
    weights = floats(row.weights, len(scores))
    above = 0.0
    low, high = _extremes(scores)
    while low < high:
        bins = doubles(row.bins, min(BINS, len(scores) + 1))
        bins[:] = 0.0
        start = np.float64(high)
        per_unit = (len(bins) - 0.5) / (start - np.float64(low))
        for index in range(len(scores)):
            bins[np.uint32((start - scores[index]) * per_unit)] += weights[index]
        crossing = 0
        while crossing < len(bins) - 1 and above + bins[crossing] < target:
            above += bins[crossing]
            crossing += 1
        count = 0
        for index in range(len(scores)):
            if np.uint32((start - scores[index]) * per_unit) == crossing:
                scores[count] = scores[index]
                weights[count] = weights[index]
                count += 1
        scores = scores[:count]
        low, high = _extremes(scores)
    ties = 0
    while ties < len(scores) and above < target:
        above += weights[ties]
        ties += 1
    return high, ties


@kernel
def cut_by_count(row: Row, scores: Array, count: int) -> tuple[np.float32, int]:
    floats(row.weights, len(scores))[:] = 1
    return cut_by_weight(row, scores, float(count))


@kernel
def _probed_floor(row: Row, probes: Array, stride: int, rank: int) -> np.float32:
    """The `rank`-th best of every `stride`-th probe."""
    scores = floats(row.scores, len(probes))
    count = 0
    for index in range(0, len(probes), stride):
        if probes[index] != MASKED:
            scores[count] = probes[index]
            count += 1
    return cut_by_count(row, scores[:count], rank)[0] if count >= rank else LOWEST


@kernel
def cut_keeping(row: Row, count: int) -> tuple[np.float32, int]:
    """The cut that keeps `count` candidates."""
    if count == 1:
        return row.top, 1
    floor = LOWEST
    maxima = maxima_of(row)
    if 2 * count <= len(maxima):  # The k-th best block maximum is at most the k-th best logit.
        floor = _probed_floor(row, maxima, int64(1), count)
    elif row.count > 4 * _PROBES:  # Guess from a sample, erring low by three standard errors.
        stride = row.count // _PROBES
        expected_rank = count / stride
        floor = _probed_floor(row, logits_of(row), stride, int(expected_rank + 3 * math.sqrt(expected_rank) + 2))
    scores = logits_from(row, floor)
    if len(scores) < count and floor != LOWEST:
        scores = logits_from(row, LOWEST)
    return cut_by_count(row, scores, count)


@kernel
def keep_best(row: Row, count: int) -> None:
    if count < row.count:
        floor, ties = cut_keeping(row, count)
        keep(row, floor, ties)


@kernel
def sorted_best(row: Row, count: int) -> Array:
    """The `count` best logits, best first, in scratch space; fewer if the row has fewer."""
    floor, ties = cut_keeping(row, count)
    heap = floats(row.scores, collect(row, floor, ties, row.scores, row.spare))
    for root in range(len(heap) // 2 - 1, -1, -1):
        _sift(heap, root, len(heap))
    for end in range(len(heap) - 1, 0, -1):
        heap[0], heap[end] = heap[end], heap[0]
        _sift(heap, int64(0), end)
    return heap


@kernel
def _sift(heap: Array, parent: int, end: int) -> None:
    """Heapsort's step. Numba's own sort allocates, and is slow to compile."""
    value = heap[parent]
    while 2 * parent + 1 < end:
        child = 2 * parent + 1
        if child + 1 < end and heap[child + 1] < heap[child]:
            child += 1
        if value <= heap[child]:
            break
        heap[parent] = heap[child]
        parent = child
    heap[parent] = value


@kernel
def floor_at_gap(row: Row, gap: float) -> np.float32:
    """The lowest float32 that is at most `gap` below the top, unscaled."""
    exact = row.top - gap
    floor = saturate(exact)
    return np.nextafter(floor, np.float32(np.inf)) if floor < exact else floor


@kernel
def gap_of_weight(row: Row, weight: float) -> float:
    """How far below the top a logit of this weight lies, unscaled."""
    return float(-np.log(np.float64(weight)) / row.scale)


@kernel
def keep_cut(row: Row, floor: np.float32, ties: int, least: int) -> None:
    """Keep a cut, or the `least` best if the cut has fewer."""
    if least > 1 and collect(row, floor, ties, row.scores, row.spare) < least:
        keep_best(row, least)
    else:
        keep(row, floor, ties)


@kernel
def keep_weights_from(row: Row, weight: float, least: int) -> None:
    """Keep the tokens at least `weight` times as likely as the best, and no fewer than `least` or one."""
    if weight > 1:
        keep_best(row, max(least, 1))
    else:
        keep_cut(row, floor_at_gap(row, gap_of_weight(row, weight)), ALL, least)
