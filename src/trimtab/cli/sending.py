"""Keeping a number of requests in flight, while their replies are handed on in order."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
# Replies wait in memory behind a slow one: this many for each request in flight. Only then does a slot go idle.
_BACKLOG = 32


async def run_in_order(
    items: Iterator[Item], run: Callable[[Item], Awaitable[Outcome]], concurrency: int, write: Callable[[Outcome], None]
) -> None:
    numbered = enumerate(items)
    waiting: dict[int, Outcome] = {}
    room = asyncio.Semaphore(concurrency * _BACKLOG)
    next_to_write = 0

    async def work() -> None:
        nonlocal next_to_write
        while await room.acquire() and (taken := next(numbered, None)):
            place, item = taken
            waiting[place] = await run(item)
            while next_to_write in waiting:
                write(waiting.pop(next_to_write))
                next_to_write += 1
                room.release()

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(concurrency):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def run_blocking(work: Coroutine[Any, Any, Outcome]) -> Outcome:
    """`asyncio.run`, for a library's function. In a notebook this thread already runs a loop, so it takes another."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, work).result()
    return asyncio.run(work)
