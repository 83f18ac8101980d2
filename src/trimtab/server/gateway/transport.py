"""HTTP to the upstream: pooled connections, time-outs, retries before the first byte, and streams cut into events.

aiohttp's errors carry the request's URL and headers, so none is quoted, or chained to ours.
"""

from __future__ import annotations

import asyncio
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property

import aiohttp

from trimtab.apis.body import Json
from trimtab.apis.reply import compact, encoded
from trimtab.apis.upstream import broken
from trimtab.core.durations import seconds_to_wait
from trimtab.errors import UpstreamError
from trimtab.server.gateway.address import Address
from trimtab.server.gateway.failures import UNREACHABLE, refusal
from trimtab.version import VERSION

ATTEMPTS = 3
LARGEST_EVENT = 2**25  # Bytes. One event may hold a whole prompt, scored with alternatives.
_LARGEST_ERROR = 2**16
_TRANSIENT = (429, 502, 503)  # Not 500 or 504, after which the upstream may still be at work.
_BACKOFF = 0.1  # Seconds.
_LONGEST_WAIT = 5  # Seconds. A longer Retry-After is the client's to wait out.
_CONNECT_SECONDS = 10
_LAST_BYTES_SECONDS = 0.1


class Transport:
    """`timeout` is the longest that the upstream may be silent."""

    def __init__(self, address: Address, timeout: float) -> None:
        self.address = address
        self._timeout = timeout

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        headers = {"User-Agent": f"trimtab/{VERSION}", "Accept-Encoding": "identity"}
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=headers | self.address.headers,
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookie must not go out with another's request.
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=self._timeout),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def fetch(self, path: str, body: Json | None = None) -> bytes:
        """A whole reply, asked for once: by POST if there is a body."""
        with self._own_errors():
            async with (
                asyncio.timeout(min(self._timeout, _CONNECT_SECONDS)),
                await self._ask(path, body, 1) as response,
            ):
                return await _read(response, LARGEST_EVENT)

    async def post(self, path: str, body: Json) -> bytes:
        """A whole reply that takes work, with the patience and the retries of a stream."""
        with self._own_errors():
            async with await self._ask(path, body, ATTEMPTS) as response:
                return await _read(response, LARGEST_EVENT)

    @asynccontextmanager
    async def stream(self, path: str, body: Json) -> AsyncIterator[EventReader]:
        """Leaving before the stream's end closes its connection, which tells the upstream to stop."""
        with self._own_errors():
            async with await self._ask(path, body, ATTEMPTS) as response:
                yield EventReader(response.content)

    async def _ask(self, path: str, body: Json | None, attempts: int) -> aiohttp.ClientResponse:
        method = "GET" if body is None else "POST"
        url = self.address.url(path)
        data = None if body is None else encoded(compact(body))
        headers = {} if body is None else {"Content-Type": "application/json"}
        for attempt in range(attempts):
            wait = None
            try:
                async with asyncio.timeout(self._timeout):
                    response = await self._session.request(
                        method, url, data=data, headers=headers, allow_redirects=False
                    )
            except aiohttp.SocketTimeoutError:
                raise
            except aiohttp.ClientConnectionError as cause:
                error = UpstreamError(f"the upstream cannot be reached: {_reason(cause)}", UNREACHABLE)
            else:
                if response.status == 200:
                    return response
                wait = seconds_to_wait(response.headers.get("Retry-After"))
                async with response:
                    error = refusal(response.status, await _read(response, _LARGEST_ERROR), self.address.redacted, wait)
                if response.status not in _TRANSIENT or (wait or 0) > _LONGEST_WAIT:
                    break
            if attempt + 1 < attempts:
                await asyncio.sleep((wait or 0) + _BACKOFF * 2**attempt * random.uniform(0.5, 1))
        raise error

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise UpstreamError("the upstream was silent for too long", "upstream_timeout", 504) from None
        except aiohttp.ClientResponseError:
            raise broken("is not HTTP") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise broken("was cut off") from None


class EventReader:
    """Server-sent events, or lines of JSON. Only what is asked for is read, so a slow reader slows the upstream."""

    def __init__(self, content: aiohttp.StreamReader) -> None:
        self._content = content

    async def payloads(self) -> AsyncGenerator[list[bytes], None]:
        """The data of all the events that have arrived."""
        pending = bytearray()
        while data := await self._content.readany():
            whole, newline, rest = data.rpartition(b"\n")
            if newline:
                lines = (bytes(pending) + whole).splitlines()
                pending.clear()
                yield [payload for line in lines if (payload := _payload(line))]
            pending += rest
            if len(pending) > LARGEST_EVENT:
                raise broken(f"holds an event of more than {LARGEST_EVENT} bytes")
        if payload := _payload(bytes(pending)):
            yield [payload]

    async def finish(self) -> None:
        """Let the end of a complete reply arrive, without which its connection cannot be used again."""
        if not self._content.is_eof():
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(_LAST_BYTES_SECONDS):
                    await self._content.wait_eof()


def _payload(line: bytes) -> bytes:
    field, _, value = line.partition(b":")
    if field == b"error":  # As older llama.cpp servers send one.
        return b'{"error":%s}' % value
    if field == b"data":
        return value.strip()
    return line if line.startswith(b"{") else b""


async def _read(response: aiohttp.ClientResponse, most: int) -> bytes:
    try:
        return await response.content.readexactly(most)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


def _reason(error: aiohttp.ClientConnectionError) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed, or its certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its name is unknown"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "connecting took too long" if isinstance(error, TimeoutError) else "it closed the connection"
