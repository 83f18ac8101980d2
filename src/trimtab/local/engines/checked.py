"""The checks that every engine makes before native code, which would abort the process or read out of bounds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from trimtab.core.models import ModelInfo, Runtime
from trimtab.errors import GenerationError, brief
from trimtab.local.engines.costs import EngineCosts
from trimtab.local.engines.protocol import Run
from trimtab.local.engines.vision import PlacedTile, Vision
from trimtab.text.tokenizer import Tokenizer


class CheckedEngine(ABC):
    """An `Engine` that knows what each slot holds. Its subclasses see only calls that make sense."""

    name: str
    runtime: Runtime
    costs: EngineCosts
    mixes_runs: bool  # Whether runs of several tokens gain by sharing a pass.
    vision: Vision | None = None
    adapters: Mapping[str, str] = {}

    def __init__(
        self, tokenizer: Tokenizer, info: ModelInfo, slots: int, context: int, chunk: int, sequences: int = 0
    ) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self.slots = slots
        self.sequences = sequences or slots
        self.context = context
        self.cells = self.sequences * context
        self.chunk = chunk
        self._held: list[list[int]] = [[] for _ in range(self.sequences)]
        self._closed = False

    def passes(self, runs: Sequence[Run]) -> list[list[Run]]:
        by_kind = defaultdict[object, list[Run]](list)
        for run in runs:
            by_kind[run.kind].append(run)
        return [each for alike in by_kind.values() for each in self._passes_of(alike)]

    def _passes_of(self, runs: Sequence[Run]) -> list[list[Run]]:
        """Lone tokens go together, by slot. Longer runs join them, or each other, where the engine gains by it."""
        groups = [[run] for run in sorted(runs, key=lambda run: -len(run.tokens)) if len(run.tokens) != 1]
        if lone := sorted([run for run in runs if len(run.tokens) == 1]):
            groups.append(lone)
        passes = groups[:1]
        for group in groups[1:]:
            joined = passes[-1] + group
            if self.mixes_runs and self._fits(joined) and self.costs.wasted_passes(joined) < 1:
                passes[-1] = joined
            else:
                passes.append(group)
        return passes

    def evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        self._check_runs(runs)
        try:
            rows = self._evaluate(runs)
        except BaseException:
            for run in runs:
                self._forget(run.slot, run.start)
            raise
        for run in runs:
            self._held[run.slot] += run.tokens
        return rows

    def truncate(self, slot: int, length: int) -> int:
        self._check_slots(slot)
        _check("the length", [length], 0, self.context)
        if length < len(self._held[slot]):
            self._forget(slot, length)
        return len(self._held[slot])

    def copy(self, source: int, target: int) -> None:
        self._check_slots(source, target)
        if source != target:
            self._forget(target, 0)
            if self._held[source]:
                try:
                    self._copy(source, target)
                except BaseException:
                    self._forget(target, 0)
                    raise
                self._held[target] = self._held[source].copy()

    def cells_held(self, slots: Sequence[int]) -> int:
        return sum(len(self._held[slot]) for slot in slots)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._free()

    @abstractmethod
    def _evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        """They may be any runs that fit one pass."""

    @abstractmethod
    def _truncate(self, slot: int, length: int) -> int:
        """Also called after a failure, when the slot may hold part of a call's tokens."""

    @abstractmethod
    def _copy(self, source: int, target: int) -> None:
        """The target is empty, and the source is not."""

    @abstractmethod
    def _free(self) -> None: ...

    def _forget(self, slot: int, length: int) -> None:
        del self._held[slot][self._truncate(slot, length) :]

    def _fits(self, runs: Sequence[Run]) -> bool:
        """A pass has room for a token of each slot, and one chunk more."""
        return len(runs) <= self.slots and sum(len(run.tokens) - 1 for run in runs) <= self.chunk

    def _check_slots(self, *slots: int) -> None:
        if self._closed:
            raise GenerationError("the model is closed")
        _check("the slot", slots, 0, self.sequences - 1)

    def _check_runs(self, runs: Sequence[Run]) -> None:
        slots = [run.slot for run in runs]
        self._check_slots(*slots)
        if not runs or len(set(slots)) < len(runs):
            raise GenerationError(f"a pass needs one or more different slots, not {slots}")
        first = runs[0]
        if len({run.kind for run in runs}) > 1:
            raise GenerationError("a pass takes one adapter, and a picture's tile only alone")
        if first.adapter and first.adapter.name not in self.adapters:
            raise GenerationError(f"there is no adapter {brief(first.adapter.name)}")
        if first.tile:
            self._check_tile(first.tile, first.start, len(first.tokens))
        else:
            _check("the number of tokens", [len(run.tokens) for run in runs], 1, self.chunk)
            _check("a token id", [token for run in runs for token in run.tokens], 0, len(self.tokenizer) - 1)
        for slot, start, tokens, outputs, _, _ in runs:
            if start != len(self._held[slot]):
                raise GenerationError(f"slot {slot} holds {len(self._held[slot])} tokens, not {brief(start)}")
            if start + len(tokens) > self.context:
                raise GenerationError(f"slot {slot} is full: its context is {self.context} tokens")
            _check("the number of outputs", [outputs], 1, len(tokens))
        if len(runs) > 1 and not self._fits(runs):
            raise GenerationError(f"{sum(len(run.tokens) for run in runs)} tokens are too many for one pass")

    def _check_tile(self, placed: PlacedTile, start: int, count: int) -> None:
        if placed.tile.whole and (start, start + count) != (placed.start, placed.end):
            raise GenerationError("a tile whose cells attend to each other must come whole")
        _check("the start", [start], placed.start, placed.end - 1)
        _check("the number of tokens", [count], 1, count if placed.tile.whole else min(self.chunk, placed.end - start))


def _check(what: str, values: Iterable[int], least: int, most: int) -> None:
    for value in values:
        is_integer = type(value) is int or isinstance(value, Integral)  # The first test is far quicker.
        if not (is_integer and least <= value <= most):
            raise GenerationError(f"{what} must be an integer from {least} to {most}, not {brief(value)}")
