"""Fitting a model's layers, and then its pool, to the GPUs' memory.

llama.cpp itself says what each trial would take, from a model that is only described. A card's memory is taken at once,
so what it calls free is free, and it needs no account.
"""

from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, TypeAlias

from trimtab.errors import NoRoomError
from trimtab.local.engines import cache_checkpoints
from trimtab.local.engines.account import ACCOUNT, Need
from trimtab.local.engines.llamacpp import cuda, sizing
from trimtab.local.engines.llamacpp.cards import Card, Placement, cards_for, how_to_use_a_gpu
from trimtab.local.engines.llamacpp.context import BaseContext, Context, cache_costs
from trimtab.local.engines.llamacpp.sizing import Costs, PoolSize
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions

MARGIN = 2**30  # Bytes left free on each card, as llama-server leaves, for what a back end takes while it runs.
_log = logging.getLogger(__name__)

Rooms: TypeAlias = Mapping[Card, int]  # The bytes that a model may take of each card.
LeastContext: TypeAlias = Callable[[Weights], BaseContext]  # Opens the smallest that the model is to run with.


class Offload(NamedTuple):
    placement: Placement
    pool: PoolSize
    host_bytes: int
    roomiest: Card  # It is to take the projector.


def fit(files: Sequence[Path], options: EngineOptions, reserved: int) -> Offload | None:
    """None for a model that is to run on the CPU. `reserved` bytes are for its projector and adapters."""
    rooms = dict(free_rooms(options))
    roomiest = max(rooms, key=rooms.__getitem__, default=None)
    if roomiest:
        rooms[roomiest] -= reserved
    placement = place(files, options, rooms, lambda weights: _least_context(weights, options))
    if not (roomiest and placement):
        warn_of_the_cpu(options, rooms)
        return None
    with closing(Weights(files, placement, described_only=True)) as weights:
        least = _least_pool(weights, options)
        on_host, on_cards = _costs_of(weights, options)
        pools = []
        for card, costs in on_cards.items():
            room = min(rooms[card], card.memory().total // ACCOUNT.models)
            pool = sizing.pool_size(options, weights.trained_context, costs, room, room)
            pools.append(pool if pool.context >= least.context else least)  # The layers have left room for that.
        if (host_room := ACCOUNT.room(options.memory) - reserved) < math.inf:
            fair_share = ACCOUNT.fair_share(options.memory)
            pools.append(sizing.pool_size(options, weights.trained_context, on_host, host_room, fair_share))
    pool = PoolSize(*map(min, zip(*pools, strict=True)))
    return Offload(placement, pool, pool.bytes_at(on_host), roomiest)


def least_need(files: Sequence[Path], options: EngineOptions) -> Need | None:
    """If it had the cards to itself. None for a model that would run on the CPU even then."""
    placement = place(files, options, whole_rooms(options), lambda weights: _least_context(weights, options))
    if not placement:
        return None
    with closing(Weights(files, placement, described_only=True)) as weights:
        on_host, on_cards = _costs_of(weights, options)
        pool = _least_pool(weights, options)
    return Need(pool.bytes_at(on_host), on_cards=sum(map(pool.bytes_at, on_cards.values())))


def free_rooms(options: EngineOptions) -> Rooms:
    return {card: card.memory().free - MARGIN for card in cards_for(options)}


def whole_rooms(options: EngineOptions) -> Rooms:
    return {card: card.memory().total - MARGIN for card in cards_for(options)}


def place(files: Sequence[Path], options: EngineOptions, rooms: Rooms, least_context: LeastContext) -> Placement:
    """As many layers as fit. A number that was asked for is placed even if it may not."""
    if not rooms:
        return {}

    def overflows(placement: Placement, *cards: Card) -> bool:
        with (
            closing(Weights(files, placement, described_only=True)) as weights,
            closing(least_context(weights)) as trial,
        ):
            return any(trial.bytes_on(card) > rooms[card] for card in cards)

    def most_on(card: Card, later: Placement) -> int:
        counts = range(1, wanted - sum(later.values()) + 1)
        return bisect_left(counts, True, key=lambda count: overflows({card: count, **later}, card))

    with closing(Weights(files, described_only=True)) as weights:
        wanted = min(options.gpu_layers or weights.layers, weights.layers)
    spread = _in_proportion(wanted, rooms)
    if not overflows(spread, *spread):
        return spread
    filled: Placement = {}
    for card in reversed(list(rooms)):  # The last has the output, which is larger than a layer.
        if count := most_on(card, filled):
            filled = {card: count, **filled}
    if options.gpu_layers and sum(filled.values()) < wanted:
        return spread
    if not filled and options.device != "auto":
        raise NoRoomError(f"device={options.device!r} has too little memory free for any layer of {files[0].name}")
    return filled


def warn_of_the_cpu(options: EngineOptions, rooms: Rooms) -> None:
    """For a model that has no layer on a card."""
    if rooms:
        _log.warning("Running on the CPU, since the GPU has too little memory free for any layer.")
    elif options.gpu_layers:
        _log.warning("gpu_layers has no effect, since llama.cpp finds no GPU. %s", how_to_use_a_gpu())
    elif not options.wants_cpu:
        cuda.warn_if_unused(how_to_use_a_gpu)


def _in_proportion(layers: int, rooms: Rooms) -> Placement:
    sums = list(accumulate((max(room, 1) for room in rooms.values()), initial=0))
    bounds = pairwise(round(layers * each / sums[-1]) for each in sums)
    return {card: end - start for card, (start, end) in zip(rooms, bounds, strict=True) if end > start}


def _least_pool(weights: Weights, options: EngineOptions) -> PoolSize:
    """Layers give way to this one, and a larger one gives way to layers."""
    context = options.context_for(weights.trained_context)
    return PoolSize(context, options.slots, sizing.padded(context))


def _least_context(weights: Weights, options: EngineOptions) -> Context:
    weights.check_causal()
    layout = sizing.lay_out(weights, options, _least_pool(weights, options))
    return Context(weights, options.slots, layout.cells, layout.batch, threads=1)


def _costs_of(weights: Weights, options: EngineOptions) -> tuple[Costs, dict[Card, Costs]]:
    """On the host and on each card, from three contexts."""
    most = max(options.slots, sizing.MOST_SEQUENCES)
    layout = sizing.lay_out(weights, options, _least_pool(weights, options)._replace(sequences=most))
    cells = sizing.padded(layout.cells)

    def bytes_with(sequences: int, cells: int) -> list[int]:
        with closing(Context(weights, sequences, cells, layout.batch, threads=1)) as context:
            return list(map(context.bytes_on, (None, *weights.placement)))

    def costs(narrow: int, wide: int, long: int) -> Costs:
        cell = max(math.ceil((long - wide) / cells), 1)
        sequence = max(math.ceil((wide - narrow) / (most - 1)), 0)
        # `lay_out` may add a window of cells for each sequence.
        return Costs(wide - cells * cell - most * sequence, cell, sequence + weights.window * cell)

    host, *on_cards = map(costs, bytes_with(1, cells), bytes_with(most, cells), bytes_with(most, 2 * cells))
    state = cache_costs(weights).state
    on_host = Costs(
        fixed=host.fixed + sizing.working_bytes(weights, layout.batch),
        cell=host.cell + sizing.PER_CELL_RECORD,
        sequence=host.sequence + state * cache_checkpoints.most_kept(state, options.slots),
    )
    return on_host, dict(zip(weights.placement, on_cards, strict=True))
