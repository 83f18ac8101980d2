"""The choices whose latest tokens wait to be written out, so that their next pass need not wait for that."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from trimtab.local.task import Task

_BURST_SECONDS = 0.04  # Tokens that come faster are written several at once, which costs less and no reader notices.


class Backlog:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._can_lag: dict[Task, bool] = {}
        self._next_burst = 0.0

    @property
    def is_burst_due(self) -> bool:
        return self._clock() >= self._next_burst

    def add(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task not in self._can_lag:
                self._can_lag[task] = task.can_lag

    def take_urgent(self) -> list[Task]:
        """Those whose text has a say in their next draw."""
        urgent = [task for task, can_lag in self._can_lag.items() if not can_lag]
        for task in urgent:
            del self._can_lag[task]
        return urgent

    def take_all(self) -> list[Task]:
        tasks = list(self._can_lag)
        self._can_lag.clear()
        self._next_burst = self._clock() + _BURST_SECONDS
        return tasks
