"""One request's events, for a caller that blocks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Self

from trimtab.errors import GenerationError, TrimtabError
from trimtab.generation.events import Delta, Event, Result
from trimtab.generation.plan import Plan
from trimtab.generation.scheduler import Job
from trimtab.generation.worker import Worker


class Stream:
    """Iterate for each `Delta` as it comes; `result` is all of them joined. Closing or dropping it cancels."""

    def __init__(self, plan: Plan, worker: Worker) -> None:
        self.seed, self.warnings = plan.seed, tuple(plan.warnings)
        self._queue: SimpleQueue[Event | TrimtabError | None] = SimpleQueue()
        self._events: list[Event] = []
        self._ended = False
        self._error: TrimtabError | None = None
        job = Job(plan, self._queue.put)
        self._cancel = weakref.finalize(self, job.cancel)
        worker.submit([job])

    def __iter__(self) -> Iterator[Delta]:
        return self

    def __next__(self) -> Delta:
        while not self._ended:
            try:
                item = self._queue.get()
            except KeyboardInterrupt:
                self.close()
                raise
            if item is None or isinstance(item, TrimtabError):
                self._ended, self._error = True, item
            else:
                self._events.append(item)
                if isinstance(item, Delta):
                    return item
        if self._error:
            raise self._error
        raise StopIteration

    def result(self) -> Result:
        """Wait for the end."""
        for _ in self:
            pass
        return Result.of(self._events)

    def close(self) -> None:
        self._cancel()
        self._queue.put(GenerationError("the stream was closed before its end"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
