"""What each step did at one position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MODEL = "model"  # The name of the distribution before any step.


@dataclass(frozen=True)
class StepTrace:
    """After one step: how many tokens are left, and each candidate's probability, or None if it has been cut."""

    name: str
    kept: int
    probabilities: tuple[float | None, ...]


@dataclass(frozen=True)
class Trace:
    """`tokens` are the candidates: the model's best, and then any more that are best in the end."""

    tokens: tuple[int, ...]
    steps: tuple[StepTrace, ...]
    moment: str = ""  # The name under which a server remembers this position, for the playground to redraw.

    def cut_by(self, token: int) -> str | None:
        """The step that removed a candidate, or None if it survived."""
        index = self.tokens.index(token)
        if self.steps[-1].probabilities[index] is not None:  # A forced token may have been cut before.
            return None
        return next(step.name for step in self.steps if step.probabilities[index] is None)


Survivors = tuple[NDArray[np.int64], NDArray[np.float64]]  # Ids in order, and their probabilities.


def build_trace(names: Sequence[str], stages: Sequence[Survivors], top: int, also: Sequence[int]) -> Trace:
    """`stages` holds the model's distribution, and then one for each name."""
    tokens = list(dict.fromkeys([*_best(*stages[0], top), *_best(*stages[-1], top), *also]))
    steps = []
    for name, (ids, probabilities) in zip((MODEL, *names), stages, strict=True):
        places = np.minimum(np.searchsorted(ids, tokens), len(ids) - 1)
        found = zip(ids[places] == tokens, probabilities[places].tolist(), strict=True)
        steps.append(StepTrace(name, len(ids), tuple(share if present else None for present, share in found)))
    return Trace(tuple(tokens), tuple(steps))


def _best(ids: NDArray[np.int64], probabilities: NDArray[np.float64], count: int) -> list[int]:
    floor = np.partition(probabilities, -count)[-count] if count < len(ids) else 0.0
    near = np.flatnonzero(probabilities >= floor)
    best: list[int] = ids[near[np.argsort(-probabilities[near], kind="stable")[:count]]].tolist()
    return best
