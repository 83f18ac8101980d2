"""The kernel that truncates a row and draws its token. One block runs one row.

As on the host, the token with the least cost, `ln(noise) + (top − logit) / temperature`, wins. Costs are in float64.
Top-p's cut is never searched for: a winner outside the nucleus takes all that ranks below it along, and the same
noise races again.
"""

from __future__ import annotations

import triton
import triton.language as tl

from trimtab.sampling.gpu import layout, noise
from trimtab.sampling.gpu.layout import INFINITY, load_float, program_of, saturate
from trimtab.sampling.gpu.ranking import (
    best_key,
    cut_at,
    gather,
    load_logits,
    logit_of,
    mass_from,
    rank_key,
    scan,
    token_of,
    top_k_cut,
)


@triton.jit
def _cost(log_noise: tl.tensor, logits: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return log_noise + (top.to(tl.float64) - logits.to(tl.float64)) * scale


@triton.jit
def _improve(winner: tl.tensor, to_beat: tl.tensor, keys: tl.tensor, costs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The key and the cost of the winner, once these tokens have raced too."""
    least = tl.min(costs)
    if least < to_beat:
        winner = tl.max(tl.where(costs == least, keys, tl.full((), -(2**62), tl.int64)))
        to_beat = least
    return winner, to_beat


@triton.jit
def _race(
    row: tl.tensor,
    vocab_size: tl.tensor,
    maxima: tl.tensor,
    best: tl.tensor,
    cut: tl.tensor,
    key: tl.tensor,
    scale: tl.tensor,
    scratch: tl.tensor,
    tile: tl.constexpr,
    threads: tl.constexpr,
) -> tl.tensor:
    """The rank key of the winner among the tokens that reach a cut.

    The best token and each group's leader set a cost to beat. No token has less noise than its leader, so that
    cost puts a floor under each group's logits, and only the few hundred tokens above the floors get noise.
    """
    top = logit_of(best)
    leaders, least_noise = noise.leaders(key, tl.arange(0, maxima.shape[0]))
    log_least = tl.log(least_noise)
    leader_logits = load_logits(row, leaders, vocab_size)
    leader_keys = rank_key(leader_logits, leaders)
    leader_costs = tl.where(leader_keys >= cut, _cost(log_least, leader_logits, top, scale), INFINITY)
    winner, to_beat = _improve(best, tl.log(noise.exponentials(key, token_of(best))), leader_keys, leader_costs)

    floors = saturate(top.to(tl.float64) - (to_beat - log_least) / scale)
    candidates, count = gather(row, vocab_size, maxima, cut, floors, scratch, tile)
    for start in range(0, count, threads):
        index = start + tl.arange(0, threads)
        tokens = tl.load(candidates + index, index < count, other=vocab_size)
        logits = load_logits(row, tokens, vocab_size)
        costs = _cost(tl.log(noise.exponentials(key, tokens)), logits, top, scale)
        winner, to_beat = _improve(winner, to_beat, rank_key(logits, tokens), costs)
    return winner


@triton.jit
def draw_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    jobs: tl.tensor,
    tokens: tl.tensor,
    scratches: tl.tensor,
    scratch_stride: tl.tensor,
    groups: tl.constexpr,
    scan_tile: tl.constexpr,
    stages: tl.constexpr,
    tile: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    """A row's scratch is int32: two for each of `groups`, a power of two, and one for each token."""
    index = tl.program_id(0).to(tl.int64)
    job = jobs + index * layout.JOB_WORDS
    if tl.load(job + layout.PROGRAM) == 0:
        tl.store(tokens + index, layout.SKIPPED)
        return
    program = program_of(job)
    row = logits + index * stride
    scratch = scratches + index * scratch_stride

    rate = load_float(program + layout.TOP_P_RATE).to(tl.float32)
    maxima, masses, lane_maxima = scan(row, vocab_size, rate, scratch, groups, scan_tile, stages)
    top = tl.max(maxima)
    if tl.abs(top) == INFINITY:
        tl.store(tokens + index, layout.FAILED)
        return
    best = best_key(row, vocab_size, maxima)
    top_k = tl.load(program + layout.TOP_K).to(tl.int32)
    if top_k == 1:
        tl.store(tokens + index, token_of(best))
        return

    unmasked = cut_at(tl.full((), -INFINITY, tl.float64))
    k_cut = unmasked
    if top_k > 0:
        k_cut = top_k_cut(row, vocab_size, maxima, lane_maxima, top_k, best, scratch, tile, threads)
    min_p_cut = cut_at(top.to(tl.float64) - load_float(program + layout.MIN_P_DEPTH))
    cut = tl.maximum(k_cut, min_p_cut)

    top_p = load_float(program + layout.TOP_P)
    total = tl.sum((masses * tl.exp2((maxima - top) * rate)).to(tl.float64))
    earlier_cut = tl.maximum(
        tl.where(tl.load(program + layout.TOP_K_BEFORE_TOP_P) != 0, k_cut, unmasked),
        tl.where(tl.load(program + layout.MIN_P_BEFORE_TOP_P) != 0, min_p_cut, unmasked),
    )
    if earlier_cut > unmasked:
        total = mass_from(row, vocab_size, maxima, earlier_cut, top, rate, scratch, tile)

    position = tl.load(job + layout.LENGTH) - tl.load(job + layout.PROMPT_LENGTH)
    key = noise.hashed(tl.load(program + layout.KEY).to(tl.uint64, bitcast=True), position)
    scale = load_float(program + layout.SCALE)
    winner = best
    racing = cut < best
    while racing:
        winner = _race(row, vocab_size, maxima, best, cut, key, scale, scratch, tile, threads)
        cut = winner + 1
        racing = (top_p < 1) & (winner != best)
        if racing:
            racing = mass_from(row, vocab_size, maxima, cut, top, rate, scratch, tile) >= top_p * total
    tl.store(tokens + index, token_of(winner))
