"""Keeping a number of requests in flight, while their replies are handed on in order."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator

from trimtab.batch.output import Entry, entry_for
from trimtab.batch.tasks import Task
from trimtab.endpoints import Post

# Replies wait in memory behind a slow one: this many for each request in flight. Only then does a slot go idle.
_BACKLOG = 32


async def send_all(tasks: Iterator[Task], post: Post, concurrency: int, write: Callable[[Entry], None]) -> None:
    numbered = enumerate(tasks)
    waiting: dict[int, Entry] = {}
    room = asyncio.Semaphore(concurrency * _BACKLOG)
    next_to_write = 0

    async def work() -> None:
        nonlocal next_to_write
        while await room.acquire() and (taken := next(numbered, None)):
            place, task = taken
            response = None if task.line.fault else await post(task.line.path, task.body)
            waiting[place] = entry_for(task, response)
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
