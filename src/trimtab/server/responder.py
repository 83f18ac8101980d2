"""Writing one HTTP response, to a reader that may stall."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping

from starlette.types import Scope, Send

from trimtab.errors import RequestError

READER_IS_BEHIND = "trimtab.reader_is_behind"  # A key of the scope, for a test of whether a write would wait.
_PIECE_BYTES = 2**18  # uvicorn buffers a whole write, however long its reader stalls, and waits only before the next.


class Responder:
    """A response is `respond`, or else `begin` and then any number of `write`s."""

    def __init__(self, scope: Scope, send: Send, request_id: str, stall_seconds: float) -> None:
        self.ended = False
        self._send = send
        self._request_id = request_id
        self._stall_seconds = stall_seconds
        self._reader_is_behind: Callable[[], bool] = scope.get(READER_IS_BEHIND, lambda: True)

    async def respond_json(self, status: int, data: bytes, **headers: str) -> None:
        await self.respond(status, data, {"content-type": "application/json", **headers})

    async def respond(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        await self.begin(status, {**headers, "content-length": str(len(data))})
        await self.write(data, last=True)

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        every = {**headers, "x-request-id": self._request_id, "x-content-type-options": "nosniff"}
        pairs = [(name.encode(), value.encode()) for name, value in every.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, *, last: bool) -> None:
        self.ended = last
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            message = {"type": "http.response.body", "body": data[start:end], "more_body": end < len(data) or not last}
            if self._reader_is_behind():  # A timer for every token would be a good part of a gateway's work.
                await self._send_in_time(message)
            else:
                await self._send(message)

    async def _send_in_time(self, message: dict[str, object]) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send(message)
        except TimeoutError:
            self.ended = True
            raise RequestError("the client stopped reading", code="stalled", status=408) from None
