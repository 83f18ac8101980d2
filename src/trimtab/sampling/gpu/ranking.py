"""Finding cuts in a row without sorting it.

A token's *rank key* is an integer that is higher for a higher logit, and on a tie for a lower id. Top-k, top-p and
min-p each keep the tokens whose keys reach some key, their *cut*. One pass takes the maximum of each group of 256
ids, and later passes read only the groups whose maximum could matter.
"""

from __future__ import annotations

import triton
import triton.language as tl

from trimtab.sampling.gpu.layout import INFINITY, LARGEST, saturate
from trimtab.sampling.gpu.noise import GROUP

ID_BITS = tl.constexpr(20)
LAST_ID = tl.constexpr(2**ID_BITS.value - 1)
_MAGNITUDE = tl.constexpr(2**31 - 1)  # A float32's bits but its sign.


@triton.jit
def _ordinal(logit: tl.tensor) -> tl.tensor:
    """An int32 in the order of the floats, and the same for both zeros."""
    bits = logit.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _MAGNITUDE), bits)


@triton.jit
def rank_key(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (_ordinal(logit).to(tl.int64) << ID_BITS) - token + LAST_ID


@triton.jit
def logit_of(key: tl.tensor) -> tl.tensor:
    ordinal = (key >> ID_BITS).to(tl.int32)
    magnitude = tl.abs(ordinal).to(tl.float32, bitcast=True)
    return tl.where(ordinal < 0, -magnitude, magnitude)


@triton.jit
def token_of(key: tl.tensor) -> tl.tensor:
    return (~key & LAST_ID).to(tl.int32)


@triton.jit
def cut_at(floor: tl.tensor) -> tl.tensor:
    """The cut that keeps the unmasked logits of at least a float64."""
    rounded = saturate(floor)
    return rank_key(rounded, tl.where(rounded.to(tl.float64) < floor, -1, LAST_ID))


@triton.jit
def load_logits(row: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return tl.load(row + tokens, tokens < vocab_size, other=-INFINITY).to(tl.float32)


@triton.jit
def scan(
    row: tl.tensor,
    vocab_size: tl.tensor,
    rate: tl.tensor,
    scratch: tl.tensor,
    groups: tl.constexpr,
    tile: tl.constexpr,
    stages: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The one pass over the whole row, `tile` groups at a time. It reads NaN as +infinity.

    Returns each group's maximum, each group's mass relative to that, and the maximum at each place in the tile.
    """
    summary = scratch.to(tl.pointer_type(tl.float32))
    lane_maxima = tl.full((tile, GROUP), -INFINITY, tl.float32)
    for start in tl.range(0, tl.cdiv(vocab_size, GROUP), tile, num_stages=stages):
        group = start + tl.arange(0, tile)
        logits = load_logits(row, group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], vocab_size)
        logits = tl.where(logits < INFINITY, logits, INFINITY)
        lane_maxima = tl.maximum(lane_maxima, logits)
        best = tl.max(logits, 1)
        tl.store(summary + group, best)
        tl.store(summary + groups + group, tl.sum(tl.exp2((logits - tl.maximum(best, -LARGEST)[:, None]) * rate), 1))
    tl.debug_barrier()
    every = tl.arange(0, groups)
    maxima = tl.load(summary + every, every * GROUP < vocab_size, other=-INFINITY)
    masses = tl.load(summary + groups + every, every * GROUP < vocab_size, other=0.0)
    tl.debug_barrier()
    return maxima, masses, lane_maxima


@triton.jit
def best_key(row: tl.tensor, vocab_size: tl.tensor, maxima: tl.tensor) -> tl.tensor:
    group = token_of(tl.max(rank_key(maxima, tl.arange(0, maxima.shape[0]))))
    tokens = group * GROUP + tl.arange(0, GROUP)
    return tl.max(rank_key(load_logits(row, tokens, vocab_size), tokens))


@triton.jit
def _list_groups(chosen: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """Write the numbers of the chosen groups to `scratch`, and return how many they are."""
    flags = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(scratch + tl.cumsum(flags, 0) - 1, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(flags)


@triton.jit
def _load_groups(
    row: tl.tensor, vocab_size: tl.tensor, group: tl.tensor, cut: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Their tokens and logits, with -inf below the cut."""
    tokens = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    logits = load_logits(row, tokens, vocab_size)
    kept = (logits > logit_of(cut)) | ((logits == logit_of(cut)) & (tokens <= token_of(cut)))
    return tokens, tl.where(kept, logits, -INFINITY)


@triton.jit
def mass_from(
    row: tl.tensor,
    vocab_size: tl.tensor,
    maxima: tl.tensor,
    cut: tl.tensor,
    top: tl.tensor,
    rate: tl.tensor,
    scratch: tl.tensor,
    tile: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens that reach a cut, where the best weighs 1. Sums across groups are in float64."""
    groups: tl.constexpr = maxima.shape[0]
    listed = _list_groups(maxima >= logit_of(cut), scratch)
    masses = tl.zeros((tile,), tl.float64)
    for start in range(0, listed, tile):
        index = start + tl.arange(0, tile)
        _, logits = _load_groups(row, vocab_size, tl.load(scratch + index, index < listed, other=groups), cut)
        masses += tl.sum(tl.exp2((logits - top) * rate), 1).to(tl.float64)
    return tl.sum(masses)


@triton.jit
def gather(
    row: tl.tensor,
    vocab_size: tl.tensor,
    maxima: tl.tensor,
    cut: tl.tensor,
    floors: tl.tensor,
    scratch: tl.tensor,
    tile: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """List the tokens that reach both a cut and their own group's floor. Returns a pointer to them, and how many."""
    groups: tl.constexpr = maxima.shape[0]
    group_floors = (scratch + groups).to(tl.pointer_type(tl.float32))
    candidates = scratch + 2 * groups
    tl.store(group_floors + tl.arange(0, groups), floors)
    listed = _list_groups(maxima >= tl.maximum(floors, logit_of(cut)), scratch)
    count = 0
    for start in range(0, listed, tile):
        index = start + tl.arange(0, tile)
        group = tl.load(scratch + index, index < listed, other=groups)
        tokens, logits = _load_groups(row, vocab_size, group, cut)
        kept = logits >= tl.load(group_floors + group, index < listed, other=INFINITY)[:, None]
        in_group = tl.sum(kept.to(tl.int32), 1)
        before_group = count + tl.cumsum(in_group, 0) - in_group
        tl.store(candidates + before_group[:, None] + tl.cumsum(kept.to(tl.int32), 1) - 1, tokens, kept)
        count += tl.sum(in_group)
    tl.debug_barrier()
    return candidates, count


@triton.jit
def _bound_kth(lane_maxima: tl.tensor, k: tl.tensor, top: tl.tensor) -> tl.tensor:
    """A cut that keeps the best k tokens and seldom many more: one that k lanes' maxima reach."""
    ordinals = _ordinal(lane_maxima)
    low = _ordinal(tl.full((), -LARGEST, tl.float32)).to(tl.int64)
    high = _ordinal(top).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        count = tl.sum((ordinals >= middle.to(tl.int32)).to(tl.int32))
        low = tl.where(count >= k, middle, low)
        high = tl.where(count < k, middle - 1, tl.where(count <= 2 * k, middle, high))
    return low << ID_BITS


@triton.jit
def top_k_cut(
    row: tl.tensor,
    vocab_size: tl.tensor,
    maxima: tl.tensor,
    lane_maxima: tl.tensor,
    k: tl.tensor,
    best: tl.tensor,
    scratch: tl.tensor,
    tile: tl.constexpr,
    threads: tl.constexpr,
) -> tl.tensor:
    """Bisects the keys of the few tokens above a bound, until exactly k are left."""
    low = _bound_kth(lane_maxima, k, logit_of(best))
    high = best
    candidates, total = gather(row, vocab_size, maxima, low, tl.full(maxima.shape, -LARGEST, tl.float32), scratch, tile)
    kept = total
    while kept > k:
        middle = (low + high + 1) >> 1
        reached = tl.zeros((threads,), tl.int32)
        for start in range(0, total, threads):
            index = start + tl.arange(0, threads)
            tokens = tl.load(candidates + index, index < total, other=vocab_size)
            reached += (rank_key(load_logits(row, tokens, vocab_size), tokens) >= middle).to(tl.int32)
        count = tl.sum(reached)
        low = tl.where(count >= k, middle, low)
        kept = tl.where(count >= k, count, kept)
        high = tl.where(count >= k, high, middle - 1)
    return low
