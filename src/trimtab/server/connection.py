"""A client's connection: uvicorn's HTTP protocol, with a deadline for the headers and fewer system calls."""

from __future__ import annotations

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trimtab.server.responder import READER_IS_BEHIND


class _HeadJoiningTransport:
    """Sends a reply's head together with the start of its body. uvicorn sends them apart, which wakes the client twice.

    That would add up to a tenth to a short reply's delay through a gateway.
    A head that no body follows goes out at the next turn of the event loop.
    """

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._head or not data.startswith(b"HTTP/"):
            self._transport.write(self._head + data)
            self._head = b""
        else:
            self._head = data
            self._loop.call_soon(self._send_head)

    def close(self) -> None:
        self._send_head()
        self._transport.close()

    def _send_head(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")


def with_header_timeout(seconds: float) -> type[asyncio.Protocol]:
    """The deadline starts at the connection, or at the first byte after a reply. uvicorn times only idle ones."""

    class Connection(HttpToolsProtocol):
        _header_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(cast(asyncio.Transport, _HeadJoiningTransport(transport, self.loop)))
            self._start_timer()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            awaits_headers = self.cycle is None or self.cycle.response_complete
            if awaits_headers:
                self._start_timer()

        def on_headers_complete(self) -> None:
            self._stop_timer()
            flow = self.flow
            self.scope[READER_IS_BEHIND] = lambda: flow.write_paused  # type: ignore[literal-required]
            super().on_headers_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def _start_timer(self) -> None:
            if self._header_timer is None:  # Or a byte now and then would put it off for ever.
                self._header_timer = self.loop.call_later(seconds, self.transport.close)

        def _stop_timer(self) -> None:
            if self._header_timer is not None:
                self._header_timer.cancel()
                self._header_timer = None

    return Connection
