"""The thread that owns the engine."""

from __future__ import annotations

import atexit
import gc
import logging
import threading
from collections.abc import Sequence
from weakref import WeakSet

from trimtab.errors import UnavailableError
from trimtab.local.engines.turns import EngineThread
from trimtab.local.job import Job
from trimtab.local.scheduler import Scheduler

_log = logging.getLogger(__name__)


class Worker:
    """Steps a scheduler while there is work. `submit` and `stop` are for any thread."""

    def __init__(self, scheduler: Scheduler, engine_thread: EngineThread | None = None) -> None:
        self.scheduler = scheduler
        self.engine_thread = engine_thread
        self.has_died = False  # Of a fault that was no one request's.
        self._arrivals: list[Job] = []
        self._jobs = WeakSet[Job]()  # A scheduler that has failed may have lost track of some.
        self._stopping = False
        self._abandoned = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="trimtab-generation", daemon=True)
        atexit.register(self.stop)  # Native code must not be running while the process unloads it.
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not self._stopping

    @property
    def waiting(self) -> int:
        """Prompts that have no slot yet."""
        return len(self._unstarted())

    @property
    def waiting_calls(self) -> int:
        return len({job.call_id for job in self._unstarted()})

    def check_alive(self) -> None:
        if not self.alive:
            raise self._unavailable()

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.check_alive()
            self._arrivals += jobs
            self._jobs.update(jobs)
            self._changed.notify()

    def stop(self, *, wait: bool = True) -> None:
        """Fail what is unfinished, and wait until the engine is no longer in use.

        Without `wait`, as for a model that was dropped, the thread lets go of the engine when it ends.
        """
        with self._changed:
            self._stopping = True
            self._abandoned = not wait
            self._changed.notify()
        if wait:
            self._thread.join()

    def _unstarted(self) -> list[Job]:
        return [job for job in (*self.scheduler.waiting, *self._arrivals) if not job.over and not job.next_choice]

    def _unavailable(self) -> UnavailableError:
        cause = "the model's generation thread has died; the log says why" if self.has_died else "the model is closed"
        return UnavailableError(cause)

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException:
            self.has_died = True
            _log.exception("The generation thread has died, so its model takes no more requests")
        with self._changed:
            self._stopping = True
        self.scheduler.running.clear()
        for job in list(self._jobs):
            job.end(self._unavailable())
        atexit.unregister(self.stop)
        if self._abandoned:
            del self.scheduler
            gc.collect()  # Reference cycles hold the weights, and the collector cannot see how large those are.

    def _loop(self) -> None:
        busy = False
        while True:
            if not busy or self._arrivals or self._stopping:
                with self._changed:
                    self._changed.wait_for(lambda: self._arrivals or self._stopping)
                    if self._stopping:
                        return
                    self.scheduler.waiting.add(self._arrivals)
                    self._arrivals = []
            if self.engine_thread:
                busy = self.engine_thread.take_turn(self.scheduler.step, lambda: self._arrivals or self._stopping)
            else:
                busy = self.scheduler.step()
