"""One request's events, for a caller that blocks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Self

from trimtab.backends.local.job import Job
from trimtab.backends.local.plan import Plan
from trimtab.core.events import Delta, Event, Result
from trimtab.errors import GenerationError, TrimtabError


class Stream:
    """Iterate for each `Delta` as it comes; `result` is all of them joined. Closing or dropping it cancels."""

    def __init__(self, plan: Plan, submit: Callable[[Job], None]) -> None:
        self.seed, self.warnings = plan.seed, tuple(plan.warnings)
        self._submit = submit  # Its model stays open for as long as this is held.
        self._queue = queue = SimpleQueue[Event | TrimtabError | None]()
        self._all_queued = all_queued = threading.Event()
        self._events: list[Event] = []
        self._ended = self._closed = False
        self._error: TrimtabError | None = None

        def receive(item: Event | TrimtabError | None) -> None:  # Not a method, which would keep the stream alive.
            queue.put(item)
            if item is None or isinstance(item, TrimtabError):
                all_queued.set()

        self._job = Job(plan, receive)
        weakref.finalize(self, self._job.cancel).atexit = False
        submit(self._job)

    def __iter__(self) -> Iterator[Delta]:
        return self

    def __next__(self) -> Delta:
        while not (self._ended or self._closed):
            if isinstance(event := self._take(), Delta):
                return event
        if self._error and not self._closed:
            raise self._error
        raise StopIteration

    def result(self) -> Result:
        """Wait for the end."""
        with self._closing_if_interrupted():
            self._all_queued.wait()  # Waking for every token would take a core from the engine.
        while not self._ended:
            self._take()
        if self._error:
            raise self._error
        return Result.of(self._events)

    def close(self) -> None:
        """Stop generating, from any thread."""
        self._closed = True
        self._job.cancel()
        self._job.sink(GenerationError("the stream was closed before its end"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> Event | None:
        with self._closing_if_interrupted():
            item = self._queue.get()
        if item is None or isinstance(item, TrimtabError):
            self._ended, self._error = True, item
            return None
        self._events.append(item)
        return item

    @contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.close()
            raise
