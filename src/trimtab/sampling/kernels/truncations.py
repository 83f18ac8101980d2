"""Steps that remove candidates by rank or probability."""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling.kernels.dispatch import step
from trimtab.sampling.kernels.draw import coin
from trimtab.sampling.kernels.intrinsics import BLOCK, block_on_stack
from trimtab.sampling.kernels.jit import inlined, kernel
from trimtab.sampling.kernels.layout import Array, Row, State, doubles, floats, int64, integers
from trimtab.sampling.kernels.ranking import (
    ALL,
    LOWEST,
    collect,
    cut_by_count,
    cut_by_weight,
    floor_at_gap,
    gap_of_weight,
    keep,
    keep_best,
    keep_cut,
    keep_weights_from,
    logits_from,
    sorted_best,
)
from trimtab.sampling.kernels.row import MASKED, count_alive, logits_of, mask, maxima_of, saturate, scan, writable
from trimtab.sampling.kernels.weights import block_of, entropy, mass, mass_from, moments, sums_of, weigh


@kernel
def _floor_holding(row: Row, share: float, total: float, least_gap: float) -> np.float32:
    """A floor at least `least_gap` below the top, with `share` of the mass above it and few tokens to spare."""
    negligible = (1 - share) * total / row.count  # Lighter tokens hold less than 1 − share, all together.
    weight = 1 / 64
    while True:
        floor = floor_at_gap(row, max(gap_of_weight(row, max(weight, negligible)), least_gap))
        if weight <= negligible or mass_from(row, floor) >= share * total * 1.0001:
            return floor
        weight /= 16


@step
@inlined
def greedy(row: Row, state: State) -> None:
    keep_best(row, int64(1))


@step
@inlined
def top_k(row: Row, state: State) -> None:
    keep_best(row, state.top_k)


@step
@inlined
def min_p(row: Row, state: State) -> None:
    keep_weights_from(row, state.min_p, state.min_keep)


@step
@kernel
def top_p(row: Row, state: State) -> None:
    total = mass(row)
    scores = logits_from(row, _floor_holding(row, state.top_p, total, 0.0))
    weigh(row, scores)
    floor, ties = cut_by_weight(row, scores, state.top_p * total)
    keep_cut(row, floor, ties, state.min_keep)


@step
@inlined
def top_a(row: Row, state: State) -> None:
    keep_weights_from(row, state.top_a / mass(row), state.min_keep)


@step
@inlined
def epsilon(row: Row, state: State) -> None:
    keep_weights_from(row, state.epsilon_cutoff * mass(row), state.min_keep)


@step
@inlined
def eta(row: Row, state: State) -> None:
    nats, total = entropy(row)
    floor = min(state.eta_cutoff, math.sqrt(state.eta_cutoff) * math.exp(-nats))
    keep_weights_from(row, floor * total, state.min_keep)


@kernel
def _gap_moments(row: Row) -> tuple[float, float]:
    top = np.float64(row.top)
    gaps, squares = doubles(block_on_stack(), BLOCK), doubles(block_on_stack(), BLOCK)
    first = second = 0.0
    for block in range(len(maxima_of(row))):
        logits = block_of(row, block)
        for index in range(len(logits)):
            gap = top - np.float64(logits[index]) if logits[index] != MASKED else 0.0
            gaps[index] = gap
            squares[index] = gap * gap
        block_first, block_second = sums_of(gaps, squares, len(logits))
        first += block_first
        second += block_second
    return first, second


@step
@inlined
def top_n_sigma(row: Row, state: State) -> None:
    count = count_alive(row)
    first, second = _gap_moments(row)
    deviation = math.sqrt(max(second / count - (first / count) ** 2, 0.0))
    keep_cut(row, floor_at_gap(row, state.top_n_sigma * deviation), ALL, state.min_keep)


@kernel
def _typicality(row: Row, centre: float) -> Array:
    scores = floats(row.scores, row.count)
    for index, logit in enumerate(logits_of(row)):
        scores[index] = saturate(-abs(logit - centre))
    return scores


@step
@kernel
def typical(row: Row, state: State) -> None:
    """Surprise equals the entropy at the mean logit, so the survivors are a band around that mean."""
    total, gap = moments(row)
    centre = row.top - gap
    # Twice the gap makes a band that reaches the top, so it holds all of the mass above its floor.
    band_floor = _floor_holding(row, state.typical_p, total, 2 * gap) if state.min_keep <= 1 else LOWEST
    keep(row, band_floor, ALL)
    weigh(row, logits_of(row))
    floor, ties = cut_by_weight(row, _typicality(row, centre), state.typical_p * total)
    if state.min_keep > 1:
        wider, wider_ties = cut_by_count(row, _typicality(row, centre), state.min_keep)
        if wider < floor or (wider == floor and wider_ties > ties):
            floor = wider
            ties = wider_ties
    logits = logits_of(row)
    ids = integers(row.ids, row.count)
    kept = 0
    for index, score in enumerate(_typicality(row, centre)):
        logits[kept] = logits[index]
        ids[kept] = ids[index]
        # Without a branch, which would be mispredicted for every other token.
        ties -= score == floor
        kept += (score > floor) | ((score == floor) & (ties >= 0))
    row.count = kept
    scan(row)


@kernel
def _exact_weight(row: Row, logit: np.float32) -> float:
    return math.exp((np.float64(logit) - row.top) * row.scale)


@kernel
def _curvature_passes(row: Row, logits: Array, limit: float) -> tuple[int, float]:
    """How many second differences it takes for their sum to exceed `limit`, or 0 if it never does; and the sum.

    In float64, since on a flat row they are as small as float32's rounding.
    """
    total = first = second = 0.0
    for index, logit in enumerate(logits):
        third = _exact_weight(row, logit)
        if index >= 2:
            total += abs(first - 2 * second + third)
            if total > limit:
                return index - 1, total
        first = second
        second = third
    return 0, total


@step
@kernel
def tail_free(row: Row, state: State) -> None:
    """Sorts only as many of the best as it takes for the rest to be unable to move the cut."""
    wanted = int64(64)
    while True:
        logits = sorted_best(row, wanted)
        known = _curvature_passes(row, logits, np.inf)[1]
        count = _curvature_passes(row, logits, state.tail_free_z * known)[0]
        if len(logits) < wanted:
            break
        # A second difference is at most the sum of its two first differences, and those telescope.
        unseen = _exact_weight(row, logits[-2]) + _exact_weight(row, logits[-1])
        if count and count == _curvature_passes(row, logits, state.tail_free_z * (known + unseen))[0]:
            break
        wanted *= 4
    if count:
        keep_best(row, max(count, state.min_keep))


@step
@kernel
def xtc(row: Row, state: State) -> None:
    if coin(state) >= state.xtc_probability:
        return
    least = state.xtc_threshold * mass(row)
    if least > 1:
        return
    count = collect(row, floor_at_gap(row, gap_of_weight(row, least)), ALL, row.scores, row.spare)
    removed = count - 1
    if removed < 1:
        return
    if state.min_keep > 1 and count_alive(row) - removed < state.min_keep:
        return
    logits = floats(row.scores, count)
    spared = 0
    for index in range(count):
        if logits[index] <= logits[spared]:
            spared = index
    writable(row)
    for index, token in enumerate(integers(row.spare, count)):
        if index != spared:
            mask(row, int64(token))
