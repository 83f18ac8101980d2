"""Holding back a choice's latest tokens, so that they can be taken back before anyone has seen them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler


@dataclass
class Held:
    draw: Draw


H = TypeVar("H", bound=Held)


class Guard(ABC, Generic[H]):
    """Draws in the sampler's place. `tokens` are the choice's own list, which it keeps in step with the sampler."""

    def __init__(self, sampler: Sampler, tokens: list[int]) -> None:
        self._sampler = sampler
        self._tokens = tokens
        self._held: list[H] = []

    @property
    def held(self) -> int:
        return len(self._held)

    @abstractmethod
    def draw(self, logits: Logits, edits: Sequence[Edit]) -> bool:
        """Hold a new token, perhaps in place of several. False if it could only take tokens back."""

    @abstractmethod
    def release(self, *, everything: bool) -> list[Draw]:
        """Give up the tokens that it can no longer object to."""

    def _hold(self, held: H) -> None:
        self._held.append(held)
        self._tokens.append(held.draw.token)

    def _take_back_to(self, index: int) -> None:
        count = len(self._held) - index
        self._sampler.rewind(count)
        del self._held[-count:]
        del self._tokens[-count:]

    def _let_go(self, count: int) -> list[Draw]:
        released = self._held[:count]
        del self._held[:count]
        return [held.draw for held in released]
