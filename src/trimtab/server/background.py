"""Threads for a request's own heavy work: parsing, tokenizing, compiling and encoding.

They run at a lower priority than the engine's. At the same priority, with every core in use, Linux may leave one of
them a core to itself and put two of the engine's on another. Those wait for each other by spinning, and a step then
takes twenty times as long.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_NICENESS = 5  # A quarter of a core that it shares with the engine.


def background_pool(name: str, threads: int | None = None) -> ThreadPoolExecutor:
    """Threads and processes that its work starts inherit the priority, so it must not load a model."""
    return ThreadPoolExecutor(threads, name, initializer=_lower_priority)


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere, niceness belongs to the whole process.
        os.nice(_NICENESS)


_SHARED_POOL = background_pool("trimtab-background")


async def in_background(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_SHARED_POOL, work)


async def in_background_if(large: bool, work: Callable[[], T]) -> T:
    """Small work takes less time than handing it to a thread."""
    return await in_background(work) if large else work()
