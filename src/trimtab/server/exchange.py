"""`Exchange`: one HTTP request and its response, which ends with one line in the log however it ends."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from trimtab.apis.openai.replies import error_shape
from trimtab.apis.reply import Reply, compact, encoded
from trimtab.apis.route import Route
from trimtab.errors import ContextLengthError, RequestError, TrimtabError, UnavailableError
from trimtab.server.log_entry import CLIENT_GONE, LogEntry
from trimtab.server.responder import Responder
from trimtab.server.service import Service

_PROMPT_FIELDS = ("messages", "input", "input_prefix", "prompt", "text")
_log = logging.getLogger(__name__)


class Exchange:
    """Whatever is raised inside its `async with` is answered as an error, in the shape of `route`'s."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send, name: str) -> None:
        self.service = service
        self.request = Request(scope, receive)
        # Of a header that is repeated, the first counts.
        self.headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in reversed(scope["headers"])}
        given_id = self.headers.get("x-request-id", "")
        self.log_entry = LogEntry(service.metrics, scope["method"], scope["path"], name, given_id)
        self.responder = Responder(scope, send, self.log_entry.id, service.limits.stall_seconds)
        self.route: Route | None = None
        self.streaming: Reply | None = None  # Once a stream's headers are out.
        self.silent_since = asyncio.get_running_loop().time()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if isinstance(error, ClientDisconnect):
                self.log_entry.status = CLIENT_GONE
            elif isinstance(error, TrimtabError):
                await self._fail(error)
            elif isinstance(error, Exception):
                _log.error("Request %s failed", self.log_entry.id, exc_info=error)
                surprise = f"{type(error).__name__} in request {self.log_entry.id}; the log has more"
                await self._fail(TrimtabError(surprise))
            elif error:  # The server's shutdown has cancelled it.
                self.log_entry.status = UnavailableError.status
        finally:
            self.log_entry.end(routine=self.route is None or self.route.path.startswith("/playground/"))
        return isinstance(error, Exception)

    @contextmanager
    def while_client_waits(self) -> Iterator[None]:
        """The work inside is cancelled if the client leaves, or if the server has drained for long enough."""
        working = asyncio.current_task()
        assert working is not None
        watching = asyncio.create_task(self._cancel_when_client_leaves(working))
        self.service.generating.add(working)
        try:
            yield
        except asyncio.CancelledError:
            working.uncancel()
            if watching.done():
                raise ClientDisconnect from None
            raise UnavailableError("the server shut down before the reply was finished") from None
        finally:
            watching.cancel()
            self.service.generating.discard(working)

    async def _cancel_when_client_leaves(self, working: asyncio.Task[None]) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        if not self.responder.ended:
            working.cancel()

    async def _fail(self, error: TrimtabError) -> None:
        route = self.route
        self.log_entry.fail(error, route.dialect if route else None)
        if isinstance(error, ContextLengthError) and route:  # The backend knows only that it had a prompt.
            error.param = next((name for name in _PROMPT_FIELDS if name in route.properties), error.param)
        shaped = (route.error if route else error_shape)(error)
        if self.responder.ended:
            return
        with suppress(RequestError):  # The reader has stalled.
            if self.streaming:
                await self.responder.write(encoded(self.streaming.failed(shaped)), last=True)
            else:
                await self.responder.respond_json(error.status, encoded(compact(shaped)), **_advice(error))


def _advice(error: TrimtabError) -> dict[str, str]:
    if error.retry_after is not None:
        return {"retry-after": str(error.retry_after)}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}
