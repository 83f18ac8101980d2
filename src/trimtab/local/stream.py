"""One request's events, for a caller that blocks."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from typing import Self, TypeVar

from trimtab.core.events import Delta, Event, Result, stamped
from trimtab.errors import GenerationError, TrimtabError
from trimtab.local.job import Job, one_call
from trimtab.local.plan import Plan

T = TypeVar("T")


class Mailbox:
    """Where the generation thread leaves a stream's events. It must not keep the stream alive."""

    def __init__(self) -> None:
        self.queue = SimpleQueue[Event | TrimtabError | None]()
        self.complete = threading.Event()  # The last item is in the queue.
        self.listeners: tuple[Callable[[], None], ...] = ()  # Called after each arrival, on the generation thread.

    def put(self, item: Event | TrimtabError | None) -> None:
        self.queue.put(item)
        if item is None or isinstance(item, TrimtabError):
            self.complete.set()
        for listener in self.listeners:
            listener()


class Stream:
    """Iterate for each `Delta` as it comes; `result` is all of them joined. Closing or dropping it cancels.

    `mailbox` and `poll` are for `AsyncStream`, and may change in any release.
    """

    def __init__(self, plan: Plan, submit: Callable[[Job], None], fingerprint: str = "") -> None:
        self.seed = plan.seed
        self.warnings = tuple(plan.warnings)
        self.mailbox = Mailbox()
        self._submit = submit  # Its model stays open for as long as this is held.
        self._fingerprint = fingerprint
        self._events: list[Event] = []
        self._ended = False
        self._closed = False
        self._error: TrimtabError | None = None
        self._job = Job(plan, self.mailbox.put)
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

    def poll(self) -> Delta | None:
        """The next delta, if it has arrived."""
        while not (self._ended or self._closed or self.mailbox.queue.empty()):
            if isinstance(event := self._take(), Delta):
                return event
        return None

    def result(self) -> Result:
        """Wait for the end."""
        with self._closing_if_interrupted():
            self.mailbox.complete.wait()  # Waking for every token would take a core from the engine.
        while not self._ended:
            self._keep(self.mailbox.queue.get())
        if self._error:
            raise self._error
        return Result.of(self._events)

    def close(self) -> None:
        """Stop generating, from any thread."""
        self._closed = True
        self._job.cancel()
        self.mailbox.put(GenerationError("the stream was closed before its end"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> Event | None:
        with self._closing_if_interrupted():
            return self._keep(self.mailbox.queue.get())

    def _keep(self, item: Event | TrimtabError | None) -> Event | None:
        if item is None or isinstance(item, TrimtabError):
            self._ended = True
            self._error = item
            return None
        self._events.append(stamped(item, self._fingerprint))
        return item

    @contextmanager
    def _closing_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.close()
            raise


def results_of(start: Callable[[T], Stream], prompts: Sequence[T]) -> list[Result]:
    """All the prompts are generated together. If one fails, the others are cancelled."""
    with ExitStack() as stack, one_call():
        streams = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index):
                streams.append(stack.enter_context(start(prompt)))
        return [stream.result() for stream in streams]


@contextmanager
def naming_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except TrimtabError as error:
        error.add_note(f"This is about the prompt at index {index} of the list.")
        raise
