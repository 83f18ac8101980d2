"""The llama.cpp engine, with one pool of KV cache for all slots and flash attention: llama.cpp's own defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trimtab.core.adapters import Adapter
from trimtab.core.models import Runtime
from trimtab.errors import ModelError
from trimtab.local.engines import probes
from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.cache_checkpoints import Checkpoint, Checkpoints
from trimtab.local.engines.checked import CheckedEngine
from trimtab.local.engines.costs import ON_CPU, ON_GPU
from trimtab.local.engines.llamacpp import offload, sizing
from trimtab.local.engines.llamacpp.adapters import LoadedAdapters
from trimtab.local.engines.llamacpp.additions import Additions
from trimtab.local.engines.llamacpp.cards import Card, cards_for
from trimtab.local.engines.llamacpp.context import Context, cache_costs
from trimtab.local.engines.llamacpp.positions import Positions
from trimtab.local.engines.llamacpp.projectors import warn_of_blindness
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions, Run
from trimtab.local.engines.shared_cells import SharedCells

if TYPE_CHECKING:
    from trimtab.local.engines.llamacpp.vision import LlamaCppVision


def open_llamacpp(model: str, options: EngineOptions, meanwhile: Callable[[], object]) -> LlamaCppEngine:
    cards_for(options)  # A GPU that is not there is refused before a download.
    files = gguf_for(model, options.dtype, trusted=options.trust_remote_code)
    return LlamaCppEngine(files, Additions.of(model, options), options, meanwhile)


class LlamaCppEngine(CheckedEngine):
    """`meanwhile` is called while the context is made."""

    name = "llamacpp"
    mixes_runs = True

    def __init__(
        self, files: Sequence[Path], additions: Additions, options: EngineOptions, meanwhile: Callable[[], object]
    ) -> None:
        with ExitStack() as stack:
            fitted = offload.fit(files, options, reserved=additions.size)
            claim = stack.enter_context(
                ACCOUNT.claim(fitted.host_bytes if fitted else sizing.size_of(files), options.memory)
            )
            weights = stack.enter_context(closing(Weights(files, fitted.placement if fitted else None)))
            weights.check_causal()
            stack.enter_context(ACCOUNT.claim(additions.size, options.memory))
            self._adapters = LoadedAdapters(additions.adapters, weights)
            self.adapters = self._adapters.digests
            card = fitted.roomiest if fitted else None
            self.vision = vision = _open_vision(additions.projector, weights, card, options, stack)
            size = fitted.pool if fitted else sizing.claim_pool(weights, options, claim, cache_costs)
            chunk, batch, cells = sizing.lay_out(weights, options, size)
            if vision and vision.least_batch > batch:
                cells += vision.least_batch - batch  # A window's cache has room for a batch more.
                batch = vision.least_batch

            def open_context() -> Context:
                return stack.enter_context(closing(Context(weights, size.sequences, cells, batch, options.threads)))

            with ThreadPoolExecutor(1) as pool:
                opening = pool.submit(open_context)  # It needs no GIL.
                super().__init__(weights.tokenizer, weights.info, options.slots, size.context, chunk, size.sequences)
                meanwhile()
            self._native = opening.result()
            self.cells = size.cells
            self._shared_cells = SharedCells(size.sequences)
            self._positions = Positions(size.sequences)
            self._checkpoints = Checkpoints(options.slots)
            self._window = weights.window
            runtime = weights.runtime(options.device)
            self.runtime = replace(runtime, rewinds=self._native.rewinds, checkpoints=self._native.needs_checkpoints)
            # Layers on the CPU take most of a pass's time, and the host waits for them.
            self.costs = ON_GPU if runtime.cards and not runtime.cpu_layers else ON_CPU
            if options.repeatable:
                self.runtime = probes.on_a_passing_thread(self._probe)
            self._resources = stack.pop_all()

    def checkpoint(self, slot: int) -> None:
        self._check_slots(slot)
        length = len(self._held[slot])
        can_return = self._positions.outside_tiles(slot, length) == length
        if self._native.needs_checkpoints and can_return and length > self.checkpoint_within(slot, length):
            self._checkpoints.add(slot, Checkpoint(length, self._native.save(slot)))

    def checkpoint_within(self, slot: int, length: int) -> int:
        return self._checkpoints.longest_within(slot, length)

    def cells_held(self, slots: Sequence[int]) -> int:
        return super().cells_held(slots) - self._shared_cells.counted_twice(slots)

    def _probe(self) -> Runtime:
        if all(map(self._ignores_grouping, (*map(Adapter, self.adapters), None))):
            # A picture's decoding and encoding are not held to one arithmetic.
            is_portable = not (self.vision or self.runtime.cards) and self._native.operations.are_portable()
            return replace(self.runtime, repeatability="portable" if is_portable else "batch-invariant")
        return probes.with_isolation_tried(self, self.chunk, "use one slot")  # A whole chunk reaches the tiled kernels.

    def _ignores_grouping(self, adapter: Adapter | None) -> bool:
        self._native.use(adapter, self._adapters.handles)
        if not probes.ignores_grouping(self._native, len(self.tokenizer)):
            return False
        # The CPU's kernels are ours, and are held to it by tests. A GPU's must show it here.
        return not self.runtime.cards or probes.ignores_every_size(self._native, self, self._window)

    def _evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        first = runs[0]
        self._native.use(first.adapter, self._adapters.handles)
        if first.tile:
            self._positions.add(first.slot, first.tile)
            self._native.decode_tile(first, self._positions.at(first.slot, first.tile.start))
            return self._native.logits_of(runs)
        if self.vision:
            runs = [run._replace(start=self._positions.at(run.slot, run.start)) for run in runs]
        return self._native.evaluate(runs)

    def _truncate(self, slot: int, length: int) -> int:
        length = self._positions.outside_tiles(slot, length)
        self._checkpoints.drop_after(slot, length)
        saved = self._checkpoints.latest(slot)
        end = self._positions.at(slot, length)
        left = self._native.truncate(slot, end, saved and saved._replace(length=self._positions.at(slot, saved.length)))
        kept = length if left == end else saved.length if left and saved else 0
        self._positions.truncate(slot, kept)
        self._checkpoints.drop_after(slot, kept)
        self._shared_cells.truncate(slot, kept)
        return kept

    def _copy(self, source: int, target: int) -> None:
        self._native.copy(source, target)
        self._positions.copy(source, target)
        self._checkpoints.copy(source, target)
        self._shared_cells.copy(source, target, len(self._held[source]))

    def _free(self) -> None:
        self._resources.close()


def _open_vision(
    path: Path | None, weights: Weights, card: Card | None, options: EngineOptions, stack: ExitStack
) -> LlamaCppVision | None:
    if path is None:
        return None
    from trimtab.local.engines.llamacpp.vision import LlamaCppVision  # It loads a library of its own.

    try:
        return stack.enter_context(closing(LlamaCppVision(path, weights, card, options)))
    except ModelError as error:
        if options.projector:
            raise
        warn_of_blindness(error)
        return None
