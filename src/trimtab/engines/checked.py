"""The checks that every engine makes before native code, which would abort the process or read out of bounds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.protocol import ModelInfo, Step
from trimtab.errors import GenerationError, brief
from trimtab.text.tokenizer import Tokenizer


class CheckedEngine(ABC):
    """An `Engine` that knows what each slot holds. Its subclasses see only calls that make sense."""

    name: str
    repeatable = False

    def __init__(self, tokenizer: Tokenizer, info: ModelInfo, slots: int, context: int, chunk: int) -> None:
        self.tokenizer, self.info, self.slots, self.context, self.chunk = tokenizer, info, slots, context, chunk
        self._held: list[list[int]] = [[] for _ in range(slots)]
        self._closed = False

    def prefill(self, slot: int, start: int, tokens: Sequence[int], *, every_row: bool = False) -> NDArray[np.float32]:
        _check("the number of tokens", len(tokens), 1, self.chunk)
        self._check_append(slot, start, tokens)
        with self._undoing([slot]):
            rows = self._prefill(slot, tokens, len(tokens) if every_row else 1)
        self._held[slot] += tokens
        return rows

    def decode(self, steps: Sequence[Step]) -> Sequence[NDArray[np.float32]]:
        for slot, position, token in steps:
            self._check_append(slot, position, (token,))
        slots = [step.slot for step in steps]
        if not slots or any(left >= right for left, right in pairwise(slots)):
            raise GenerationError(f"a batch needs one or more slots in rising order, not {slots}")
        with self._undoing(slots):
            rows = self._decode(steps)
        for slot, _, token in steps:
            self._held[slot].append(token)
        return rows

    def truncate(self, slot: int, length: int) -> int:
        self._check_slot(slot)
        _check("the length", length, 0, self.context)
        if length < len(self._held[slot]):
            self._forget(slot, length)
        return len(self._held[slot])

    def copy(self, source: int, target: int) -> None:
        self._check_slot(source)
        self._check_slot(target)
        if source != target:
            self._forget(target, 0)
            if self._held[source]:
                with self._undoing([target]):
                    self._copy(source, target)
                self._held[target] = self._held[source].copy()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._free()

    @abstractmethod
    def _prefill(self, slot: int, tokens: Sequence[int], outputs: int) -> NDArray[np.float32]:
        """The logits after each of the last `outputs` tokens."""

    @abstractmethod
    def _decode(self, steps: Sequence[Step]) -> Sequence[NDArray[np.float32]]: ...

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

    @contextmanager
    def _undoing(self, slots: Sequence[int]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for slot in slots:
                self._forget(slot, len(self._held[slot]))
            raise

    def _check_slot(self, slot: int) -> None:
        if self._closed:
            raise GenerationError("the model is closed")
        _check("the slot", slot, 0, self.slots - 1)

    def _check_append(self, slot: int, start: int, tokens: Sequence[int]) -> None:
        self._check_slot(slot)
        if start != len(self._held[slot]):
            raise GenerationError(f"slot {slot} holds {len(self._held[slot])} tokens, not {brief(start)}")
        if start + len(tokens) > self.context:
            raise GenerationError(f"slot {slot} is full: its context is {self.context} tokens")
        last = len(self.tokenizer) - 1
        for token in tokens:
            _check("a token id", token, 0, last)


def _check(what: str, value: int, least: int, most: int) -> None:
    if not ((type(value) is int or isinstance(value, Integral)) and least <= value <= most):
        raise GenerationError(f"{what} must be an integer from {least} to {most}, not {brief(value)}")
