"""Reading several streams as one."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import TypeVar

T = TypeVar("T")


async def merged(streams: Iterator[AsyncGenerator[T, None]], lanes: int) -> AsyncGenerator[T, None]:
    """`lanes` streams run at once, each only a little ahead of the reader. The first failure closes them all."""
    queue: asyncio.Queue[tuple[T] | Exception | None] = asyncio.Queue(lanes)

    async def lane() -> None:
        try:
            for stream in streams:
                async with aclosing(stream):
                    async for item in stream:
                        await queue.put((item,))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    tasks = [asyncio.create_task(lane()) for _ in range(lanes)]
    try:
        for _ in tasks:
            while entry := await queue.get():
                if isinstance(entry, Exception):
                    raise entry
                yield entry[0]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
