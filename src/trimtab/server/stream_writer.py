"""Writing a streamed reply, with pings while it has nothing to say."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from starlette.requests import ClientDisconnect

from trimtab.apis.reply import Reply, encoded
from trimtab.errors import RequestError
from trimtab.server.background import in_background_if
from trimtab.server.exchange import Exchange

PING_SECONDS = 8.0  # Proxies and agents hang up on silence, which a queue or a long prompt can make last minutes.
_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class StreamWriter:
    """The first write sends the status. So pings wait for `accept`, and Trimtab's own checks come before that."""

    def __init__(self, exchange: Exchange, reply: Reply) -> None:
        self._exchange = exchange
        self._reply = reply
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._pinger: asyncio.TimerHandle | asyncio.Task[None] | None = None
        if exchange.streaming:  # It began while the model was loading.
            reply.follow(exchange.streaming)
            exchange.streaming = reply
            self.accept()

    @property
    def _due(self) -> float:
        return self._exchange.silent_since + PING_SECONDS

    def accept(self) -> None:
        if self._pinger is None:  # A timer first, since most streams end before they would need a task.
            self._pinger = self._loop.call_at(self._due, self._start_pinging)

    def close(self) -> None:
        if self._pinger:
            self._pinger.cancel()

    async def write(self, make: Callable[[], bytes], *, large: bool = False, last: bool = False) -> None:
        """`make` runs in the writer's turn too, since a reply may number its events."""
        exchange = self._exchange
        async with self._turn:
            if exchange.responder.ended:  # A ping has found that the reader is gone, or comes after the end.
                raise ClientDisconnect
            data = await in_background_if(large, make)
            if exchange.streaming is None:
                exchange.streaming = self._reply
                await exchange.responder.begin(200, {"content-type": self._reply.stream_type, **_HEADERS})
            if data or last:
                exchange.silent_since = self._loop.time()
                await exchange.responder.write(data, last=last)

    async def keep_pinging(self) -> None:
        with suppress(RequestError, ClientDisconnect):
            while True:
                if self._loop.time() >= self._due:
                    await self.write(lambda: encoded(self._reply.ping()))
                await asyncio.sleep(self._due - self._loop.time())

    def _start_pinging(self) -> None:
        self._pinger = asyncio.create_task(self.keep_pinging())


@contextmanager
def pinging_meanwhile(exchange: Exchange, find_stream: Callable[[], Awaitable[Reply | None]]) -> Iterator[None]:
    """For the wait for a model. `find_stream` is called only if that is long, and says whether there is one to ping."""

    async def ping() -> None:
        await asyncio.sleep(PING_SECONDS)
        if reply := await find_stream():
            await StreamWriter(exchange, reply).keep_pinging()

    pinger = asyncio.create_task(ping())
    try:
        yield
    finally:
        pinger.cancel()
