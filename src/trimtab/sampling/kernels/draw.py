"""The draw: the token with the least `ln(noise) − logit` wins. `noise.py` defines the noise.

A block's least noise is known from one hash, so a block whose best logit cannot win even with that noise is
never read. In a block that could win, only the logits high enough to do so are hashed.
"""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling import noise
from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, bits_of_double, lowest_bit
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import Row, State, int64
from trimtab.sampling.kernels.ranking import ALL, LOWEST
from trimtab.sampling.kernels.row import MASKED, logits_of, maxima_of, reaching, saturate, token_at
from trimtab.sampling.kernels.weights import block_mass, block_of, rate_of

assert BLOCK == noise.GROUP
_GOLDEN = np.uint64(noise.GOLDEN)
_FIRST, _SECOND = map(np.uint64, noise.MULTIPLIERS)


@kernel
def _hash(key: np.uint64, counter: int) -> np.uint64:
    bits = key + _GOLDEN * np.uint64(counter + 1)
    bits = (bits ^ bits >> np.uint64(30)) * _FIRST
    bits = (bits ^ bits >> np.uint64(27)) * _SECOND
    return bits ^ bits >> np.uint64(31)


@kernel
def _uniform(bits: np.uint64) -> float:
    return float((int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52)


@kernel
def _position_key(state: State) -> np.uint64:
    return _hash(state.key, state.length - state.prompt_length)


@kernel
def coin(state: State) -> float:
    return _uniform(_hash(_position_key(state), int64(noise.COIN)))


@kernel
def _log_from_below(value: float) -> float:
    """At most 0.06 under ln(value): a float's bits are a chord of the concave logarithm."""
    return float((bits_of_double(value) * 2.0**-52 - 1023.000001) * math.log(2))


@kernel
def _cost(key: np.uint64, token: int, gap: float, to_beat: float) -> float:
    """ln(noise) + the logit's gap below the top. Infinity, which takes no logarithm, if that is clearly too much."""
    group = _hash(key, 4 * (token // BLOCK) + noise.LEAST)
    least = _uniform(group)
    leads = group % np.uint64(BLOCK) == np.uint64(token % BLOCK)
    excess = 0.0 if leads else _uniform(_hash(key, 4 * token + noise.EXCESS))
    if _log_from_below(least / BLOCK + excess) + gap >= to_beat:  # −ln(1 − u) ≥ u
        return np.inf
    return math.log(-math.log1p(-least) / BLOCK - math.log1p(-excess)) + gap


@kernel
def _first_best(row: Row) -> int:
    """The index of the first entry that equals the top."""
    logits = logits_of(row)
    maxima = maxima_of(row)
    block = 0
    while maxima[block] != row.top:
        block += 1
    start = block * BLOCK
    while reaching(logits, start, row.top) == 0:
        start += LANES
    return int(start + lowest_bit(reaching(logits, start, row.top)))


@kernel
def _race(row: Row, key: np.uint64, first: int, floor: np.float32, tied_before: int) -> int:
    """The winner's index, among logits above `floor` and those equal to it before an index."""
    logits = logits_of(row)
    top = np.float64(row.top)
    scale = row.scale
    winner = first
    to_beat = _cost(key, token_at(row, first), 0.0, np.inf)
    for block, best in enumerate(maxima_of(row)):
        if best < floor:
            continue
        bar = floor
        if not row.listed:
            room = to_beat - _log_from_below(_uniform(_hash(key, 4 * block + noise.LEAST)) / BLOCK)
            if (top - best) * scale >= room:
                continue
            bar = max(floor, saturate(top - room / scale))  # Rounding cannot lift this past a float32 above it.
        for start in range(block * BLOCK, min((block + 1) * BLOCK, len(logits)), LANES):
            bits = reaching(logits, start, bar)
            while bits:
                index = start + lowest_bit(bits)
                bits &= bits - np.uint64(1)
                if logits[index] > floor or index < tied_before:
                    cost = _cost(key, token_at(row, index), (top - logits[index]) * scale, to_beat)
                    if cost < to_beat:
                        winner = index
                        to_beat = cost
    return winner


@kernel
def _in_nucleus(row: Row, winner: int) -> bool:
    """Whether the tokens ranked above the winner hold less than top-p of the mass.

    Only blocks that reach the winner's logit hold such tokens. The other blocks can only help the winner,
    so they are read only until the answer is yes.
    """
    maxima = maxima_of(row)
    rate = rate_of(row.nucleus_scale)
    logit = logits_of(row)[winner]
    higher = np.nextafter(logit, np.float32(np.inf))
    total = above = 0.0
    for block, best in enumerate(maxima):
        if best >= logit:
            part = block_of(row, block)
            split = min(max(winner - block * BLOCK, 0), BLOCK)
            for piece, floor in ((part[:split], logit), (part[split:], higher)):  # A tie goes to the lower id.
                piece_total, piece_above = block_mass(piece, row.top, rate, floor)
                total += piece_total
                above += piece_above
    for block, best in enumerate(maxima):
        if above < row.nucleus * total:
            break
        if MASKED < best < logit:
            total += block_mass(block_of(row, block), row.top, rate, logit)[0]
    return bool(above < row.nucleus * total)


@kernel
def draw(row: Row, state: State) -> int:
    """A winner outside the nucleus takes all that ranks below it along, and the same noise races again."""
    first = _first_best(row)
    key = _position_key(state)
    winner = _race(row, key, first, LOWEST, ALL)
    while row.nucleus < 1 and winner != first and not _in_nucleus(row, winner):
        winner = _race(row, key, first, logits_of(row)[winner], winner)
    return token_at(row, winner)
