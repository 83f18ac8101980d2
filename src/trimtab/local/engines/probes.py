"""Running a model as it loads, to find when its logits are the same to the bit. That depends on the kernels in use."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from trimtab.core.models import Runtime
from trimtab.local.engines.protocol import Engine, Run

if TYPE_CHECKING:
    from trimtab.local.engines.llamacpp.context import Context

T = TypeVar("T")
_PROMPT = 10  # Tokens: past the eight rows at which kernels tend to change.
_CUTS = (0, 4, 6, 7, 8)
_SHARED_PASSES = 2
# Tokens in a run, on both sides of each count at which a GPU's back end changes its kernel or its tile.
_SIZES = (2, 3, 4, 5, 8, 9, 16, 17, 24, 25, 32, 33, 64, 65, 128, 129)
_LONG_TEXT = sum(_SIZES) + len(_SIZES)  # Past 512, since attention changes at every 256 keys.
_REPLY = 4  # Tokens: rounding the activations can hide a difference in one.
_log = logging.getLogger(__name__)


def on_a_passing_thread(work: Callable[[], T]) -> T:
    """OpenMP keeps a team for each thread that has used it, until that thread ends.

    With a second team, idle or not, it counts more threads than cores, and sleeps at every barrier.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def ignores_grouping(context: Context, vocab_size: int) -> bool:
    """Whether tokens give a prompt's logits when they come alone, in short runs, and among another slot's."""
    tokens = [vocab_size * position // _PROMPT for position in range(_PROMPT)]
    # Every row is an output, so that the last layers take the kernels for many tokens too.
    prefilled = context.evaluate([Run(0, 0, tokens, _PROMPT)])[0].copy()
    context.truncate(0, 0)
    rows = []
    for step, (start, end) in enumerate(pairwise(_CUTS)):
        runs = [Run(0, start, tokens[start:end], end - start)]
        if context.sequences > 1 and step < _SHARED_PASSES:  # Its cells come between the first slot's.
            runs.append(Run(1, step, tokens[-1:]))
        rows.append(context.evaluate(runs)[0].copy())
    for sequence in range(min(context.sequences, 2)):
        context.truncate(sequence, 0)
    return np.array_equal(prefilled[: _CUTS[-1]], np.concatenate(rows))


def ignores_every_size(context: Context, engine: Engine, window: int) -> bool:
    """As `ignores_grouping`, for runs of each size with a lone token after it, until a sliding `window` has moved on.

    A context that is too short for the trial fails it, since its slots together could still reach any kernel.
    """
    length = _LONG_TEXT + window
    if length + engine.slots > engine.context:
        return False
    tokens = [len(engine.tokenizer) * position // length for position in range(length)]

    def hashes_of_rows(sizes: Iterable[int], others: range) -> list[int]:
        hashes: list[int] = []
        for size in cycle(sizes):
            start = len(hashes)
            if not (given := tokens[start : start + size]):
                break
            runs = [Run(0, start, given, len(given)), *(Run(slot, 0, tokens[-1:]) for slot in others)]
            hashes += [hash(row.tobytes()) for row in context.evaluate(runs)[0]]
            for slot in others:
                context.truncate(slot, 0)
        context.truncate(0, 0)
        return hashes

    prefilled = hashes_of_rows([engine.chunk], range(0))
    sizes = [each for size in _SIZES for each in (size, 1)]
    return all(hashes_of_rows(sizes, range(1, slots)) == prefilled for slots in {1, engine.slots})


def with_isolation_tried(engine: Engine, prompt_length: int, remedy: str) -> Runtime:
    """The runtime of an empty engine whose logits depend on the batch. `remedy` is for one on which isolation fails.

    It may fail where slots share one cache: the order of a sum can then follow the cells that a sequence gets.
    """
    length = min(prompt_length, engine.context - _REPLY)
    if np.array_equal(_logits(engine, length, crowded=False), _logits(engine, length, crowded=engine.slots > 1)):
        return replace(engine.runtime, repeatability="isolated")
    why = f"this engine's logits depend on other requests, even in a pass of their own; {remedy}"
    _log.warning("A seed may not give the same text, since %s.", why)
    return replace(engine.runtime, why_unrepeatable=why)


def _logits(engine: Engine, length: int, *, crowded: bool) -> NDArray[np.float32]:
    """In a crowd, the prompt comes after another's, and the reply fills the room that that one leaves."""
    total = length + _REPLY
    tokens = [len(engine.tokenizer) * position // total for position in range(total)]
    slot = int(crowded)
    if crowded:
        engine.evaluate([Run(0, 0, tokens[1:length])])
    rows = [engine.evaluate([Run(slot, 0, tokens[:length])])[0].copy()]
    if crowded:
        engine.truncate(0, 0)
    for step, token in enumerate(tokens[length:]):
        if crowded:
            engine.evaluate([Run(0, step, [token])])
        rows.append(engine.evaluate([Run(slot, length + step, [token])])[0].copy())
    for each in {0, slot}:
        engine.truncate(each, 0)
    return np.concatenate(rows)
