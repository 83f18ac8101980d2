"""Repeatable logits from a llama.cpp without Trimtab's edits. backends/local/stock.py has the scheduler's part.

It goes without repacked weights, flash attention and the tiled kernel for K-quants, and gives each slot its own cache.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.llamacpp import invariance, library
from trimtab.engines.llamacpp.engine import LlamaCppEngine
from trimtab.engines.protocol import EngineOptions, Run, Runtime

_TILES = "GGML_CPU_TILED_MM"
_PATIENCE = 4  # Batches in a row of the same scattered slots, after which moving caches together is likely to pay.
_ADVICE = "For seeds that repeat at full speed, run `trimtab build-engine`; stored seeds will then give other text."
_log = logging.getLogger(__name__)


class StockEngine(LlamaCppEngine):
    """With separate caches, llama.cpp reads all the weights once for each run of consecutive sequences in a batch.

    So slots are mapped to sequences, which are swapped until those in use are neighbours.
    """

    _separate_caches = True

    def __init__(self, files: Sequence[Path], options: EngineOptions, meanwhile: Callable[[], object]) -> None:
        self.batches = True  # Whether several slots may decode in one pass.
        self._sequences = list(range(options.slots))
        self._last_used: set[int] = set()
        self._scattered_batches = 0
        with _without_tiles():
            super().__init__(files, options, meanwhile, repack=False, probe=True)

    def _probe(self) -> Runtime:
        runtime = replace(self.runtime, paces_prefill=False)  # Each chunk would be a pass of its own.
        if not library.is_edited():
            runtime = replace(runtime, advice=_ADVICE)
        if not invariance.ignores_chunks(self._native, len(self.tokenizer)):
            _log.warning("This model's logits depend on batching on this CPU, so a seed may not give the same text.")
            return runtime
        if self.slots > 1 and not invariance.ignores_other_slots(self._native, len(self.tokenizer)):
            self.batches = False
            _log.info("Decoding one slot at a time, to be repeatable with these weights.")
        return replace(runtime, repeatability="scheduled")

    def _mixes(self, runs: Sequence[Run]) -> bool:
        """Never, since llama.cpp would cut the runs to one length and leave lone tokens."""
        return False

    def _evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        if len(runs) == 1:
            return [self._alone(runs[0])]
        if not self.batches or any(len(run.tokens) > 1 for run in runs):
            return [self._alone(run).copy() for run in runs]
        if self._native.moves_states:
            self._gather([run.slot for run in runs])
        ordered = sorted([Run(self._sequences[run.slot], run.start, run.tokens) for run in runs])
        rows = dict(zip([run.slot for run in ordered], self._native.evaluate(ordered), strict=True))
        return [rows[self._sequences[run.slot]] for run in runs]

    def _alone(self, run: Run) -> NDArray[np.float32]:
        slot, start, tokens, outputs = run
        # The last layer sees only the rows that are asked for, and a lone one may take another kernel.
        asked = outputs if self.batches else max(outputs, min(len(tokens), 2))
        return self._native.evaluate([Run(self._sequences[slot], start, tokens, asked)])[0][-outputs:]

    def _gather(self, slots: list[int]) -> None:
        used = {self._sequences[slot] for slot in slots}
        has_holes = max(used) - min(used) >= len(used)
        if has_holes and used == self._last_used:
            self._scattered_batches += 1
        else:
            self._scattered_batches = 0
        self._last_used = used
        if self._scattered_batches >= _PATIENCE:
            self._scattered_batches = 0
            spans = (set(range(first, first + len(used))) for first in range(self.slots - len(used) + 1))
            span = max(spans, key=lambda span: len(span & used))
            for outside, hole in zip(used - span, span - used, strict=True):
                self._swap(self._sequences.index(outside), self._sequences.index(hole))

    def _swap(self, left: int, right: int) -> None:
        states = {slot: self._native.save(self._sequences[slot]) for slot in (left, right) if self._held[slot]}
        self._sequences[left], self._sequences[right] = self._sequences[right], self._sequences[left]
        held = {slot: self._held[slot].copy() for slot in states}
        for slot in (left, right):  # Both count as empty until they are whole again, in case a restore fails.
            self._forget(slot, 0)
        for slot, state in states.items():
            self._native.restore(self._sequences[slot], state)
            self._held[slot] = held[slot]

    def _sequence_of(self, slot: int) -> int:
        return self._sequences[slot]


@contextmanager
def _without_tiles() -> Iterator[None]:
    """K-quants switch to a tiled kernel from eight rows up. ggml reads this variable once, at its first product."""
    if _TILES in os.environ:
        yield
        return
    os.environ[_TILES] = "0"
    try:
        yield
    finally:
        del os.environ[_TILES]
