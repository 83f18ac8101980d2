"""Long native work that takes turns with decoding. Side by side, their spinning threads would slow both many times."""

from __future__ import annotations

import threading
from collections.abc import Callable


class SlicedWork:
    """`work` runs on a thread of its own, and puts each step that takes all the cores between `begin` and `end`."""

    def __init__(self, work: Callable[[SlicedWork], object]) -> None:
        self.cancelled = False
        self._work = work
        self._may_step = threading.Event()
        self._between_steps = threading.Event()
        self._between_steps.set()
        self._thread = threading.Thread(target=self._run, name="trimtab-encoder", daemon=True)
        self._thread.start()

    @property
    def finished(self) -> bool:
        return not self._thread.is_alive()

    def advance(self, seconds: float) -> None:
        """Let it work for so long, and then to the end of its step."""
        self._may_step.set()
        self._thread.join(seconds)
        if not self.cancelled:
            self._may_step.clear()
        self._between_steps.wait()

    def cancel(self) -> None:
        """It ends after at most one more step."""
        self.cancelled = True
        self._may_step.set()

    def join(self) -> None:
        self._thread.join()

    def begin(self) -> None:
        self._may_step.wait()
        self._between_steps.clear()

    def end(self) -> None:
        self._between_steps.set()

    def _run(self) -> None:
        try:
            self._work(self)
        finally:
            self.end()
