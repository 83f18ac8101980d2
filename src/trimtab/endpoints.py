"""Where `batch` and `replay` send their requests: a server, or the same application inside this process."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from trimtab.errors import TrimtabError, bad_field

if TYPE_CHECKING:
    import aiohttp
    from starlette.types import ASGIApp, Message

    from trimtab.server.specs import ModelSpec

_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)  # Seconds before each new attempt: a minute in all, as a restart may take.
_BUSY = (429, 502, 503, 504)
_DENIED = (401, 403)
_REQUESTS_PER_SLOT = 2  # One waits for each slot, so that none is idle.
_FEWEST_REMOTE = 16
_MOST_REMOTE = 256


class Response(NamedTuple):
    status: int
    request_id: str | None
    body: Any

    @property
    def error_message(self) -> str:
        error = self.body.get("error", self.body) if isinstance(self.body, dict) else self.body
        return str(error.get("message", error) if isinstance(error, dict) else error)[:500]


class Endpoint(Protocol):
    concurrency: int  # How many requests in flight keep it busy.

    async def post(self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
        """Raises for a failure that is not the request's own."""


def in_process(spec: ModelSpec) -> AbstractAsyncContextManager[Endpoint]:
    """Loads the model now, outside the event loop, where Ctrl-C can stop that. Leaving the block frees it."""
    from trimtab.backends.local.job import one_call
    from trimtab.server.app import create_app
    from trimtab.server.limits import Limits
    from trimtab.server.opening import local_backend
    from trimtab.server.service import Service

    stack = ExitStack()
    backend = stack.enter_context(local_backend(spec, None, limits=Limits()))

    @asynccontextmanager
    async def running() -> AsyncIterator[Endpoint]:
        with stack, _without_request_lines(), one_call():  # No one else waits, so no prompt need yield to a reply.
            await backend.start()
            try:
                yield _InProcess(create_app(Service(backend)), _REQUESTS_PER_SLOT * backend.served.slots)
            finally:
                await backend.close()

    return running()


@contextmanager
def _without_request_lines() -> Iterator[None]:
    log = logging.getLogger("trimtab.requests")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


class _InProcess:
    """A request takes the way that it takes through a server, but no port is opened."""

    def __init__(self, app: ASGIApp, concurrency: int) -> None:
        self._app = app
        self.concurrency = concurrency

    async def post(self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
        incoming = asyncio.Queue["Message"]()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": pairs}
        answering = asyncio.ensure_future(self._app(scope, incoming.get, send))
        try:
            await asyncio.shield(answering)
        except asyncio.CancelledError:  # The application would take this for a shutdown, and log a failure.
            incoming.put_nowait({"type": "http.disconnect"})
            await answering
            raise
        head, *pieces = sent
        request_id = dict(head["headers"])[b"x-request-id"].decode()
        response = Response(head["status"], request_id, json.loads(b"".join(piece["body"] for piece in pieces)))
        if response.status in _BUSY:
            raise TrimtabError(response.error_message)
        return response


def server_root(url: str) -> str:
    """An address may be given as OpenAI's clients take it, with /v1 at its end."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise bad_field("--server", url, "must be an address such as http://127.0.0.1:8080")
    return url.rstrip("/").removesuffix("/v1")


@asynccontextmanager
async def remote(url: str, api_key: str | None, model: str | None = None) -> AsyncIterator[Endpoint]:
    import aiohttp

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # A reply may take any time.
    ) as session:
        server = _OverHttp(session, server_root(url))
        await server.count_slots(model)
        yield server


class _OverHttp:
    """A server that is busy or away is tried again."""

    def __init__(self, session: aiohttp.ClientSession, root: str) -> None:
        self.concurrency = _FEWEST_REMOTE
        self._session = session
        self._root = root
        self._host = urlsplit(root).netloc.rpartition("@")[2]
        self._has_answered = False

    async def count_slots(self, model: str | None) -> None:
        """Trimtab and llama-server say how many they have."""
        import aiohttp

        query = {"model": model} if model else {}
        with suppress(aiohttp.ClientError, ValueError, TypeError, KeyError):
            async with self._session.get(f"{self._root}/props", params=query, allow_redirects=False) as reply:
                wanted = _REQUESTS_PER_SLOT * int((await reply.json())["total_slots"])
            self.concurrency = min(max(wanted, _FEWEST_REMOTE), _MOST_REMOTE)

    async def post(self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
        import aiohttp

        pauses = iter(_PAUSES)
        while True:
            try:
                response = await self._attempt(path, body, headers)
            except aiohttp.ClientError as error:
                failure = f"{self._host} does not answer: {error}"
            else:
                self._has_answered = True
                if response.status in _DENIED:
                    raise TrimtabError(f"{self._host} refuses the request: {response.error_message}")
                if response.status not in _BUSY:
                    return response
                failure = f"{self._host} keeps answering with status {response.status}: {response.error_message}"
            pause = next(pauses, None)
            if pause is None or not self._has_answered:  # A server that has never answered is likely a wrong address.
                raise TrimtabError(failure)
            await asyncio.sleep(pause)

    async def _attempt(self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> Response:
        async with self._session.post(self._root + path, json=body, headers=headers, allow_redirects=False) as reply:
            data = await reply.read()
        try:
            return Response(reply.status, reply.headers.get("x-request-id"), json.loads(data))
        except ValueError:
            if reply.status not in _BUSY + _DENIED:
                raise TrimtabError(f"{self._host} answered {path} with status {reply.status}, and no JSON") from None
            return Response(reply.status, None, reply.reason)
