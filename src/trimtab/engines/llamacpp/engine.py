"""The llama.cpp engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.checked import CheckedEngine
from trimtab.engines.llamacpp import invariance
from trimtab.engines.llamacpp.context import Context
from trimtab.engines.llamacpp.sources import gguf_for
from trimtab.engines.llamacpp.weights import Weights, wants_gpu
from trimtab.engines.protocol import EngineOptions, Run
from trimtab.engines.threads import on_a_passing_thread

_CPU_CHUNK, _GPU_CHUNK = 128, 512  # Small enough that a long prompt does not stall the other slots.
_PATIENCE = 4  # Batches in a row of the same scattered slots, after which moving caches together is likely to pay.
# With one cache, each token of a mixed pass looks over the cells of every slot in it. On a model of 135M parameters
# this many looks cost what a pass does, and on a larger one less. From 64 tokens up, attention works in tiles,
# where a look costs twelve times as much.
_LOOKS_FOR_A_PASS, _TILE, _TILED_LOOK = 2**16, 64, 12
_log = logging.getLogger(__name__)


class LlamaCppEngine(CheckedEngine):
    """To be repeatable it keeps the caches separate and the weights unpacked. The scheduler does the rest.

    With separate caches, llama.cpp reads all the weights once for each run of consecutive sequences in a batch.
    So slots are mapped to sequences, which are swapped until those in use are neighbours.
    """

    name = "llamacpp"

    def __init__(self, model: str, options: EngineOptions, meanwhile: Callable[[], object]) -> None:
        gpu = wants_gpu(options.device)
        self.repeatable = options.repeatable and not gpu  # A GPU's kernels change with the batch regardless.
        with ExitStack() as stack:
            weights = Weights(gguf_for(model, options.dtype), options.device, repack=not self.repeatable)
            stack.callback(weights.close)
            weights.check_causal()
            context, chunk = options.context_for(weights.trained_context), _GPU_CHUNK if gpu else _CPU_CHUNK
            self._sequences, self._scattered, self.batches = list(range(options.slots)), 0, True
            self._last_used: set[int] = set()

            def open_context() -> Context:
                sizes = options.slots, context, chunk + options.slots, options.thread_count()
                return stack.enter_context(closing(Context(weights, *sizes, separate=self.repeatable)))

            with invariance.without_tiles() if self.repeatable else nullcontext():
                with ThreadPoolExecutor(1) as pool:
                    opening = pool.submit(open_context)  # Mostly the clearing of its caches, which needs no GIL.
                    super().__init__(weights.tokenizer, weights.info, options.slots, context, chunk)
                    meanwhile()
                self._native = opening.result()
                if self.repeatable:
                    on_a_passing_thread(self._confirm_repeatable)
            self._resources = stack.pop_all()

    def _confirm_repeatable(self) -> None:
        if not invariance.ignores_chunks(self._native, len(self.tokenizer)):
            self.repeatable = False
            _log.warning("This model's logits depend on batching on this CPU, so a seed may not give the same text.")
        elif self.slots > 1 and not invariance.ignores_company(self._native, len(self.tokenizer)):
            self.batches = False
            _log.info("Decoding one slot at a time, to be repeatable with these weights. Not repeatable is faster.")

    def _mixes(self, runs: Sequence[Run]) -> bool:
        """Never with separate caches, where llama.cpp would cut the runs to one length and leave lone tokens."""
        if self._native.separate:
            return False
        tokens = sum(len(run.tokens) for run in runs)
        longer = sum(len(run.tokens) > 1 for run in runs)
        saved_passes = min(longer, len(runs) - 1)
        looks = tokens * sum(run.start + len(run.tokens) for run in runs)
        return looks * (_TILED_LOOK if tokens >= _TILE else 1) <= saved_passes * _LOOKS_FOR_A_PASS

    def _evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        if not self._native.separate:
            return self._native.evaluate(runs)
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
        stays_scattered = used == self._last_used and max(used) - min(used) >= len(used)
        self._scattered, self._last_used = self._scattered + 1 if stays_scattered else 0, used
        if self._scattered >= _PATIENCE:
            self._scattered = 0
            runs = (set(range(first, first + len(used))) for first in range(self.slots - len(used) + 1))
            run = max(runs, key=lambda run: len(run & used))
            for outside, hole in zip(used - run, run - used, strict=True):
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

    def _truncate(self, slot: int, length: int) -> int:
        return self._native.truncate(self._sequences[slot], length)

    def _copy(self, source: int, target: int) -> None:
        self._native.copy(self._sequences[source], self._sequences[target])

    def _free(self) -> None:
        self._resources.close()
