"""The thread that owns the engine."""

from __future__ import annotations

import atexit
import logging
import threading
from collections.abc import Sequence

from trimtab.backends.local.job import Job
from trimtab.backends.local.scheduler import Scheduler
from trimtab.errors import UnavailableError

_QUIET = 0.05  # Seconds without a request, after which idle work begins.
_log = logging.getLogger(__name__)


class Worker:
    """Steps a scheduler while there is work. `submit` and `stop` are for any thread."""

    def __init__(self, scheduler: Scheduler, *, works_when_idle: bool = False) -> None:
        self.scheduler, self.works_when_idle = scheduler, works_when_idle
        self._arrivals: list[Job] = []
        self._stopping = False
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
            raise UnavailableError("the model is closed")

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.check_alive()
            self._arrivals += jobs
            self._changed.notify()

    def stop(self, *, wait: bool = True) -> None:
        """Fail what is unfinished, and wait until the engine is no longer in use."""
        with self._changed:
            self._stopping = True
            self._changed.notify()
        if wait:
            self._thread.join()

    def _unstarted(self) -> list[Job]:
        return [job for job in (*self.scheduler.queue, *self._arrivals) if not job.over and not job.next_choice]

    def _run(self) -> None:
        try:
            self._loop()
        finally:
            with self._changed:
                self._stopping = True
                self._collect()
            self.scheduler.fail_all(UnavailableError("the model was closed"))
            atexit.unregister(self.stop)

    def _loop(self) -> None:
        wait: float | None = None  # How long to wait for a request before going on without one.
        busy = False
        while True:
            if wait != 0 or self._arrivals or self._stopping:
                with self._changed:
                    self._changed.wait_for(lambda: self._arrivals or self._stopping, wait)
                    if self._stopping:
                        return
                    busy = self._collect() or busy
            if busy:
                busy = self.scheduler.step()
                wait = 0 if busy else _QUIET if self.works_when_idle else None
            else:
                wait = 0 if self._work_ahead() else None

    def _collect(self) -> bool:
        arrivals, self._arrivals = self._arrivals, []
        if arrivals:
            self.scheduler.add(arrivals)
        return bool(arrivals)

    def _work_ahead(self) -> bool:
        try:
            return self.scheduler.work_ahead()
        except Exception:
            _log.exception("Evaluating a reply ahead of its next turn failed")
            return False
