"""Several models on one thread."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

TURN_SECONDS = 0.02  # Turns of one step would slow a small model to the pace of a large one.


class EngineThread(ThreadPoolExecutor):
    """Models that are given one take turns on it.

    So they never compete for the cores, and they share one team of OpenMP's threads, of which a second would make each
    of them sleep at every barrier.
    """

    def __init__(self) -> None:
        super().__init__(1, "trimtab-engine")
        self._last_step_seconds = 0.0

    def take_turn(self, step: Callable[[], bool], must_yield: Callable[[], object]) -> bool:
        """As long as the last model's last step, which may be a whole chunk. Returns whether there is more to do."""
        return self.submit(self._steps, step, must_yield).result()

    def _steps(self, step: Callable[[], bool], must_yield: Callable[[], object]) -> bool:
        began = time.monotonic()
        deadline = began + max(TURN_SECONDS, self._last_step_seconds)
        while step():
            now = time.monotonic()
            self._last_step_seconds = now - began
            began = now
            if must_yield() or now > deadline:
                return True
        return False
