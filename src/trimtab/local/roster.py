"""The choices that wait or run, and how each is reported, retired or failed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from trimtab.errors import GenerationError, TrimtabError
from trimtab.local.admission import FairQueue
from trimtab.local.job import Job
from trimtab.local.slots import Slots
from trimtab.local.task import Task

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, slots: Slots) -> None:
        self.waiting = FairQueue()
        self.running: list[Task] = []
        self.paused: list[Task] = []  # The youngest of `running`, while the pool has no room for them.
        self._slots = slots

    def each(self, tasks: Iterable[Task], act: Callable[[Task], T | None]) -> dict[Task, T]:
        """What `act` gives for those that are not over. A failure ends that task's job, and no other."""
        results = {}
        for task in tasks:
            if not (task.retired or task.job.over):
                try:
                    if (result := act(task)) is not None:
                        results[task] = result
                except BaseException as error:  # A panic in Rust is one. No signal reaches this thread.
                    self.fail(task.job, error)
        return results

    def report(self, tasks: Iterable[Task]) -> None:
        """Give their readers all that they have drawn."""
        self.each(tasks, self._report)

    def retire(self, task: Task) -> None:
        task.retired = True
        self.running.remove(task)
        self.waiting.release(task.job, task.generated)
        self._slots.release(task.slot)

    def fail(self, job: Job, error: BaseException) -> None:
        """Its reader first gets what its choices had drawn."""
        for task in self.running:
            if task.job is job:
                task.slot.discard()  # Its cache may be what is wrong.
                with suppress(BaseException):  # The first error is the one to tell.
                    _deliver(task)
        job.end(_fit_for_a_reply(error))

    def _report(self, task: Task) -> None:
        _deliver(task)
        if task.finished:
            self.retire(task)
            task.job.finish_choice()


def _deliver(task: Task) -> None:
    for event in task.take_events():
        task.job.sink(event)


def _fit_for_a_reply(error: BaseException) -> TrimtabError:
    if isinstance(error, TrimtabError):
        return error
    _log.error("A request failed", exc_info=error)
    return GenerationError(f"generation failed with {type(error).__name__}; the log has the details")
