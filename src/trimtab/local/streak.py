"""Passes that need no scheduling: the same choices as in the last, each with the plain token that it has just drawn.

Between two of them, the host only samples. The choices are given their tokens later, while a pass runs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from trimtab.local.engines.protocol import Run
from trimtab.local.task import Task
from trimtab.sampling.sampler import Sampler


class Streak:
    """It follows a pass of lone tokens, after which each choice took one of `tokens`."""

    def __init__(self, runs: Mapping[Task, Run], tokens: list[int]) -> None:
        self.tasks = list(runs)
        self.samplers = cast(list[Sampler], [task.plain_sampler for task in runs])
        self.can_lag = all(task.can_lag for task in runs)
        self._runs = list(runs.values())
        self._tokens = tokens
        self._passes_left = min(task.uneventful_passes for task in runs)
        self._end_tokens = frozenset().union(*{task.plan.end_tokens for task in runs})
        self._jobs = {task.job for task in runs}
        self._drawn: list[list[int]] = []  # For each pass, the tokens that the choices have not been given.

    @property
    def can_go_on(self) -> bool:
        return self._passes_left > 0 and not any(job.over for job in self._jobs)

    @property
    def is_intact(self) -> bool:
        """Whether the text that has been written leaves every choice's next draw as it was."""
        return [task.plain_sampler for task in self.tasks] == self.samplers

    def next_runs(self) -> dict[Task, Run]:
        self._passes_left -= 1
        self._runs = [
            Run(slot, start + 1, [token], outputs, tile, adapter)
            for (slot, start, _, outputs, tile, adapter), token in zip(self._runs, self._tokens, strict=True)
        ]
        return dict(zip(self.tasks, self._runs, strict=True))

    def add(self, tokens: list[int]) -> bool:
        """Returns False, and adds none, if one of them may end its reply."""
        if not self._end_tokens.isdisjoint(tokens):
            return False
        self._tokens = tokens
        self._drawn.append(tokens)
        return True

    def take_drawn(self) -> dict[Task, tuple[int, ...]]:
        drawn = dict(zip(self.tasks, zip(*self._drawn, strict=True), strict=False))
        self._drawn = []
        return drawn
