"""Running a model while it loads, without slowing the thread that runs it later."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def on_a_passing_thread(work: Callable[[], T]) -> T:
    """OpenMP keeps a team for each thread that has used it, until that thread ends.

    With a second team, idle or not, it counts more threads than cores, and sleeps at every barrier.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()
