"""How much memory a model takes on llama.cpp, how large its pool of KV cache is, and how many sequences share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from trimtab.local.engines import cache_checkpoints
from trimtab.local.engines.account import (
    ACCOUNT,
    HIDDEN_VALUE_BYTES,
    SHARE_ALONE,
    VOCABULARY_TOKEN_BYTES,
    Claim,
    Need,
    context_within,
)
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import DEFAULT_CONTEXT, EngineOptions

CELL_PADDING = 256  # llama.cpp sizes and reads its caches in multiples of this.
# Small enough that a newcomer does not wait long for a pass.
_CPU_CHUNK = 128
_GPU_CHUNK = 512
MOST_SEQUENCES = 32  # Unless there are more slots.
# Shares of the memory that the weights leave, for what a pool can do without.
_FOR_SPARE_CELLS = 0.5
_FOR_IDLE_STATES = 0.1
# Upper bounds, in bytes.
_PER_LOGIT = 2 * 4  # In the graph, and copied out of it.
_PER_MASK_ENTRY = 4 + 2
PER_CELL_RECORD = 256


class CacheCosts(NamedTuple):
    cell: int  # Bytes for each token.
    state: int  # Bytes for each sequence: its recurrent state, and its sliding window.


Measure: TypeAlias = Callable[[Weights], CacheCosts]  # It needs a context, whose module imports this one.


class Costs(NamedTuple):
    """All of a model's bytes, on the host or on one card."""

    fixed: int
    cell: int
    sequence: int


class PoolSize(NamedTuple):
    context: int  # The most tokens of one sequence.
    sequences: int
    cells: int

    def bytes_at(self, costs: Costs) -> int:
        return costs.fixed + self.cells * costs.cell + self.sequences * costs.sequence


class Layout(NamedTuple):
    chunk: int  # The most tokens of one run,
    batch: int  # and of one pass.
    cells: int  # To ask llama.cpp for.


def claim_pool(weights: Weights, options: EngineOptions, claim: Claim, measure: Measure) -> PoolSize:
    """On a CPU. Sizes it to the room that the weights' `claim` has, and makes that cover the whole model."""
    room = claim.room
    if room == math.inf:
        return unmeasured_pool(options, weights.trained_context)
    costs = _costs_of(weights, measure(weights), options.slots)
    pool = pool_size(options, weights.trained_context, costs, room, ACCOUNT.fair_share(options.memory))
    claim.resize(pool.bytes_at(costs))
    return pool


def lay_out(weights: Weights, options: EngineOptions, pool: PoolSize) -> Layout:
    chunk = _GPU_CHUNK if weights.on_gpu else _CPU_CHUNK
    batch = chunk + options.slots
    # Slots never share a window's cells, and llama.cpp gives windows no more cells than the pool has.
    in_windows = pool.sequences * min(weights.window, pool.context) + batch if weights.window else 0
    return Layout(chunk, batch, max(pool.cells, in_windows))


def least_need(weights: Weights, options: EngineOptions, share: float, measure: Measure) -> Need:
    """On a CPU, with the context that the model would have if no other were loaded."""
    capacity = ACCOUNT.capacity(options.memory)
    if capacity == math.inf:
        options.context_for(weights.trained_context)  # It refuses one that is too long.
        return Need(0)
    costs = _costs_of(weights, measure(weights), options.slots)
    pool = least_pool(options, weights.trained_context, costs, capacity, share)
    return Need(pool.bytes_at(costs), pool.context)


def encoder_bytes(weights: Weights, context: int, measure: Measure) -> int:
    """On a CPU. It takes a whole context in one pass. Only a causal one has a cache."""
    cell = _cell_overhead(context) + (measure(weights).cell if weights.is_causal else 0)
    return weights.info.size + working_bytes(weights, context) + padded(context) * cell


def unmeasured_pool(options: EngineOptions, trained: int | None) -> PoolSize:
    """Where free memory is not known, a pool has a fixed size for each slot. By default one request may fill it."""
    cells = options.slots * padded(options.context_for(trained))
    return PoolSize(options.context or min(trained or DEFAULT_CONTEXT, cells), options.slots, cells)


def least_pool(options: EngineOptions, trained: int | None, costs: Costs, room: float, share: float) -> PoolSize:
    """One context. By default it is the model's own, as far as that fits in a `share` of what the rest leaves."""
    context = context_within(share * _cells_within(room, costs, options.slots), options, trained)
    return PoolSize(context, options.slots, padded(context))


def pool_size(options: EngineOptions, trained: int | None, costs: Costs, room: float, fair_share: float) -> PoolSize:
    """The least pool, with more sequences and up to a context for each slot, as far as `room` has bytes to spare."""
    least = least_pool(options, trained, costs, room, SHARE_ALONE)
    for_states = min(_FOR_IDLE_STATES * (room - costs.fixed), room - least.bytes_at(costs))
    sequences = max(options.slots, min(options.slots + int(for_states // max(costs.sequence, 1)), MOST_SEQUENCES))
    spare = int(_FOR_SPARE_CELLS * _cells_within(min(room, fair_share), costs, sequences))
    cells = min(options.slots * least.cells, max(least.cells, spare - spare % CELL_PADDING))
    return PoolSize(least.context, sequences, cells)


def working_bytes(weights: Weights, batch: int) -> int:
    """The vocabulary, and the buffers of a pass of `batch` tokens."""
    width: int = llama.llama_model_n_embd(weights.handle)
    has_logits = weights.is_causal and not weights.pools
    per_token = width * HIDDEN_VALUE_BYTES + (weights.vocab_size * _PER_LOGIT if has_logits else 0)
    return weights.vocab_size * VOCABULARY_TOKEN_BYTES + batch * per_token


def size_of(files: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def padded(cells: int) -> int:
    return cells + -cells % CELL_PADDING


def _costs_of(weights: Weights, cache: CacheCosts, slots: int) -> Costs:
    batch = _CPU_CHUNK + slots
    return Costs(
        fixed=weights.info.size + working_bytes(weights, batch),
        cell=cache.cell + _cell_overhead(batch),
        sequence=cache.state * (1 + cache_checkpoints.most_kept(cache.state, slots)),
    )


def _cell_overhead(batch: int) -> int:
    """What a cell costs beside its keys and values."""
    return batch * _PER_MASK_ENTRY + PER_CELL_RECORD


def _cells_within(room: float, costs: Costs, sequences: int) -> float:
    return (room - costs.fixed - sequences * costs.sequence) / costs.cell
