"""How large a model's pool of KV cache is, and how many sequences share it."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from trimtab.errors import ModelError
from trimtab.local.engines import cache_checkpoints
from trimtab.local.engines.memory import bytes_in, free_memory
from trimtab.local.engines.protocol import DEFAULT_CONTEXT, EngineOptions

CELL_PADDING = 256  # llama.cpp sizes and reads its caches in multiples of this.
_MOST_SEQUENCES = 32  # Unless there are more slots.
_CONTEXT_STEP = 4096  # So that a context that is cut, and with it the fingerprint, seldom moves between starts.
# Shares of the memory that the weights leave. The rest is for other models and programs.
_FOR_ONE_CONTEXT = 0.8
_FOR_THE_POOL = 0.5
_FOR_IDLE_STATES = 0.1
_promised: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_promising = threading.Lock()


class CacheCosts(NamedTuple):
    cell: int  # Bytes for each token.
    state: int  # Bytes for each sequence: its recurrent state, and its sliding window.


@dataclass(frozen=True)
class PoolSize:
    context: int  # The most tokens of one sequence.
    sequences: int
    cells: int

    def bytes_at(self, costs: CacheCosts, slots: int) -> int:
        return self.cells * costs.cell + self.sequences * _sequence_bytes(costs, slots)


def whole_contexts(slots: int, context: int) -> PoolSize:
    """A pool that never runs out."""
    return PoolSize(context, slots, slots * padded(context))


def pool_size(options: EngineOptions, trained: int | None, costs: CacheCosts, room: int) -> PoolSize:
    """The model's own context where it fits in `room` bytes, in a pool that one request may fill."""
    slots = options.slots
    per_sequence = _sequence_bytes(costs, slots)
    spares = int(_FOR_IDLE_STATES * max(room, 0) / max(per_sequence, 1))
    sequences = max(slots, min(slots + spares, _MOST_SEQUENCES))
    fitting = (room - sequences * per_sequence) / max(costs.cell, 1)
    context = options.context_for(trained)
    if trained and not options.context:
        most = int(_FOR_ONE_CONTEXT * fitting)
        step = _CONTEXT_STEP if most >= _CONTEXT_STEP else CELL_PADDING
        least = CELL_PADDING if options.memory else DEFAULT_CONTEXT  # What is free now may soon be more.
        context = trained if trained <= most else min(trained, max(most - most % step, least))
    cells = min(slots * padded(context), max(context, int(_FOR_THE_POOL * fitting)))
    return PoolSize(context, sequences, padded(cells))


def room_beside(weights: int, options: EngineOptions) -> int | None:
    """Bytes for a cache, once weights of this size are loaded. Ask before they are. None if it cannot be known."""
    limit = free_memory() if options.memory is None else bytes_in(options.memory)
    if limit is None:
        return None
    if options.memory is not None and limit < weights:
        raise ModelError(f"its weights take {weights / 2**20:,.0f} MiB, and memory={options.memory!r} is less")
    with _promising:
        return limit - weights - sum(_promised.values())


def promise(model: object, size: int) -> None:
    """Until it is dropped or promised 0. A pool takes its memory late, so what is free does not show it."""
    with _promising:
        _promised[model] = size


def padded(cells: int) -> int:
    return cells + -cells % CELL_PADDING


def _sequence_bytes(costs: CacheCosts, slots: int) -> int:
    return costs.state * (1 + cache_checkpoints.most_kept(costs.state, slots))
