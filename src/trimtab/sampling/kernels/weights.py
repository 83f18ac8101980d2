"""Probabilities, as weights relative to the best token's. Sums are in float32 within a block and float64 across."""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling.kernels.intrinsics import BLOCK, block_on_stack, block_sum, float_from_bits
from trimtab.sampling.kernels.jit import inlined, kernel
from trimtab.sampling.kernels.layout import Array, Row, floats
from trimtab.sampling.kernels.row import maxima_of, saturate

_QUARTER = BLOCK // 4
_ZERO = np.float32(0)
_DEEPEST = np.float32(-100)  # A weight below 2 ** this is zero, which keeps slow subnormal numbers away.

# (2 ** x − 1) / x, interpolated at Chebyshev's nodes on [−1/2, 1/2]. So 2 ** x is exact at 0, and within 1e-8.
_SERIES = tuple(map(np.float32, (0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 0.000154531629)))


@kernel
def rate_of(scale: float) -> np.float32:
    """The factor that turns a gap below the top into a power of two. Never 0, as -inf × 0 is NaN."""
    return saturate(max(scale / math.log(2), 1e-37))


@kernel
def weight(logit: np.float32, top: np.float32, rate: np.float32) -> np.float32:
    """A token's probability relative to the best: 2 ** ((logit − top) × rate)."""
    exponent = (logit - top) * rate
    bounded = exponent if exponent > _DEEPEST else _DEEPEST
    whole = np.rint(bounded)
    x = bounded - whole
    c = _SERIES
    square = x * x  # Pairs of terms make a shorter chain of dependent steps than Horner's rule.
    series = np.float32(1) + x * (c[0] + x * c[1] + square * (c[2] + x * c[3] + square * (c[4] + x * c[5])))
    power = float_from_bits(np.int32(np.int32(np.int32(whole) + np.int32(127)) << np.int32(23)))
    return np.float32(series * power) if exponent > _DEEPEST else _ZERO


@kernel
def weigh(row: Row, logits: Array) -> Array:
    """The weights of some of the row's logits, in `row.weights`."""
    weights = floats(row.weights, len(logits))
    top = row.top
    rate = rate_of(row.scale)
    for index in range(len(logits)):
        weights[index] = weight(logits[index], top, rate)
    return weights


@inlined
def _weigh_block(logits: Array, top: np.float32, rate: np.float32, weights: Array) -> None:
    if len(logits) < BLOCK:
        for index in range(len(logits)):
            weights[index] = weight(logits[index], top, rate)
        return
    # A weight is a long chain of dependent steps. Four side by side keep the processor busy, at half the time.
    for index in range(_QUARTER):
        first = weight(logits[index], top, rate)
        second = weight(logits[index + _QUARTER], top, rate)
        third = weight(logits[index + 2 * _QUARTER], top, rate)
        fourth = weight(logits[index + 3 * _QUARTER], top, rate)
        weights[index] = first
        weights[index + _QUARTER] = second
        weights[index + 2 * _QUARTER] = third
        weights[index + 3 * _QUARTER] = fourth


@inlined
def sums_of(first: Array, second: Array, count: int) -> tuple[float, float]:
    """Of the first `count` terms in each of two blocks."""
    for index in range(np.uint64(count), np.uint64(BLOCK)):  # A signed index may wrap, which costs a scatter.
        first[index] = second[index] = 0
    return np.float64(block_sum(first)), np.float64(block_sum(second))


@kernel
def block_mass(logits: Array, top: np.float32, rate: np.float32, floor: np.float32) -> tuple[float, float]:
    """The weight of up to a block of logits, and of those among them that reach a floor."""
    if len(logits) == 0:
        return 0.0, 0.0
    every, reached = floats(block_on_stack(), BLOCK), floats(block_on_stack(), BLOCK)
    _weigh_block(logits, top, rate, every)
    for index in range(len(logits)):
        reached[index] = every[index] if logits[index] >= floor else _ZERO
    return sums_of(every, reached, len(logits))


@kernel
def block_of(row: Row, block: int) -> Array:
    return floats(row.logits + 4 * BLOCK * block, min(BLOCK, row.count - BLOCK * block))


@kernel
def mass_from(row: Row, floor: np.float32) -> float:
    """The weight of the logits that reach a floor. Reads only the blocks that hold one."""
    rate = rate_of(row.scale)
    total = 0.0
    for block, best in enumerate(maxima_of(row)):
        if best >= floor:
            total += block_mass(block_of(row, block), row.top, rate, floor)[1]
    return total


@kernel
def mass(row: Row) -> float:
    """Z, the sum of all weights; the best token's probability is 1 / Z."""
    return mass_from(row, saturate(row.top + _DEEPEST / np.float64(rate_of(row.scale))))


@kernel
def _block_moments(logits: Array, top: np.float32, rate: np.float32) -> tuple[float, float]:
    weights, depths = floats(block_on_stack(), BLOCK), floats(block_on_stack(), BLOCK)
    _weigh_block(logits, top, rate, weights)
    for index in range(len(logits)):
        exponent = (logits[index] - top) * rate
        depths[index] = -weights[index] * (exponent if exponent > _DEEPEST else _DEEPEST)
    return sums_of(weights, depths, len(logits))


@kernel
def moments(row: Row) -> tuple[float, float]:
    """Z, and the expected distance below the top, unscaled."""
    rate = rate_of(row.scale)
    total = 0.0
    depth = 0.0
    for block in range(len(maxima_of(row))):
        block_total, block_depth = _block_moments(block_of(row, block), row.top, rate)
        total += block_total
        depth += block_depth
    return total, float(depth / total / rate)


@kernel
def entropy(row: Row) -> tuple[float, float]:
    """In nats; and Z."""
    total, gap = moments(row)
    return float(math.log(total) + gap * rate_of(row.scale) * math.log(2)), total
