"""Streams for asyncio: a thin layer over the blocking ones, which holds no thread while it waits."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Self, TypeVar

from trimtab.core.events import Delta, Result
from trimtab.errors import GenerationError
from trimtab.local.job import one_call
from trimtab.local.stream import Stream, naming_prompt

T = TypeVar("T")


class AsyncStream:
    """A `Stream` for `async for`. It starts when it is first awaited. Cancelling, closing or dropping it stops it."""

    def __init__(self, start: Callable[[], Stream]) -> None:
        self._start = start
        self._stream: Stream | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._closed:
            raise StopAsyncIteration
        stream = await self._started()
        while not stream.mailbox.complete.is_set():
            if delta := stream.poll():
                return delta
            await self._wait(stream, to_the_end=False)
        if delta := next(stream, None):  # All has arrived, so this does not block.
            return delta
        raise StopAsyncIteration

    async def result(self) -> Result:
        """Wait for the end."""
        stream = await self._started()
        await self._wait(stream, to_the_end=True)
        return stream.result()

    async def aclose(self) -> None:
        """Stop generating."""
        self._closed = True
        if self._stream:
            self._stream.close()

    async def __aenter__(self) -> Self:
        await self._started()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _started(self) -> Stream:
        """Planning may take seconds, so a thread does it. If the task is cancelled meanwhile, its stream is dropped."""
        async with self._starting:
            if self._stream is None:
                if self._closed:
                    raise GenerationError("the stream was closed before its start")
                self._stream = await asyncio.to_thread(self._start)
                if self._closed:
                    self._stream.close()
        return self._stream

    async def _wait(self, stream: Stream, *, to_the_end: bool) -> None:
        loop = asyncio.get_running_loop()
        arrived = asyncio.Event()
        mailbox = stream.mailbox

        def is_ready() -> bool:
            return mailbox.complete.is_set() or not (to_the_end or mailbox.queue.empty())

        def wake() -> None:
            if is_ready():
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(arrived.set)

        mailbox.listeners += (wake,)
        try:
            if not is_ready():
                await arrived.wait()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        finally:
            mailbox.listeners = tuple(listener for listener in mailbox.listeners if listener is not wake)


async def async_results_of(start: Callable[[T], AsyncStream], prompts: Sequence[T]) -> list[Result]:
    """All the prompts are generated together. If one fails, the others are cancelled."""
    async with AsyncExitStack() as stack:
        streams = []
        with one_call():
            for index, prompt in enumerate(prompts):
                with naming_prompt(index):
                    streams.append(await stack.enter_async_context(start(prompt)))
        return [await stream.result() for stream in streams]
