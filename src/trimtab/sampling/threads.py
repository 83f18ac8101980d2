"""Threads that help a caller with its batch. An executor's futures would cost as much as sampling two rows."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import SimpleQueue


class _Helpers:
    def __init__(self) -> None:
        self.inbox = SimpleQueue[Callable[[], None]]()
        self.count = 0

    def serve(self) -> None:
        while True:
            with suppress(MemoryError):  # It has no workspace, and leaves the rows to the others.
                self.inbox.get()()


def ask_for_help(work: Callable[[], None], count: int) -> None:
    """So many other threads will call `work`, perhaps when none is left. Waking one can take as long as ten rows."""
    helpers = _helpers(os.getpid())
    while helpers.count < count:
        helpers.count += 1
        threading.Thread(target=helpers.serve, name="trimtab-sampler", daemon=True).start()
    for _ in range(count):
        helpers.inbox.put(work)


@cache
def _helpers(process: int) -> _Helpers:
    """For each process, since threads do not survive a fork."""
    return _Helpers()
