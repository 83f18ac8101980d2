"""Where `batch` and `replay` send their requests: a server, or the same application inside this process."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from trimtab.errors import TrimtabError, bad_field

if TYPE_CHECKING:
    from starlette.types import Message

    from trimtab.server.service import Service

_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)  # Seconds before each new attempt: a minute in all, as a restart may take.
_BUSY = (429, 502, 503, 504)
_DENIED = (401, 403)


class Response(NamedTuple):
    status: int
    request_id: str | None
    body: Any

    @property
    def error_message(self) -> str:
        error = self.body.get("error", self.body) if isinstance(self.body, dict) else self.body
        return str(error.get("message", error) if isinstance(error, dict) else error)[:500]


Post: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[Response]]  # Takes a route's path, and a body.


@asynccontextmanager
async def in_process(service: Service) -> AsyncIterator[Post]:
    """A request takes the way that it takes through a server, but no port is opened."""
    from trimtab.server.app import create_app

    app = create_app(service)

    async def post(path: str, body: dict[str, Any]) -> Response:
        incoming = asyncio.Queue["Message"]()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        await app({"type": "http", "method": "POST", "path": path, "headers": []}, incoming.get, send)
        head, *pieces = sent
        request_id = dict(head["headers"])[b"x-request-id"].decode()
        response = Response(head["status"], request_id, json.loads(b"".join(piece["body"] for piece in pieces)))
        if response.status in _BUSY:
            raise TrimtabError(response.error_message)
        return response

    await service.backend.start()
    try:
        yield post
    finally:
        await service.backend.close()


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
async def remote(url: str, api_key: str | None) -> AsyncIterator[Post]:
    """A server that is busy or away is tried again. Its `post` raises for a failure that is not the request's own."""
    import aiohttp

    root = server_root(url)
    host = urlsplit(root).netloc.rpartition("@")[2]
    has_answered = False

    async def attempt(path: str, body: dict[str, Any]) -> Response:
        async with session.post(root + path, json=body, allow_redirects=False) as reply:
            data = await reply.read()
        try:
            return Response(reply.status, reply.headers.get("x-request-id"), json.loads(data))
        except ValueError:
            if reply.status not in _BUSY + _DENIED:
                raise TrimtabError(f"{host} answered {path} with status {reply.status}, and not with JSON") from None
            return Response(reply.status, None, reply.reason)

    async def post(path: str, body: dict[str, Any]) -> Response:
        nonlocal has_answered
        pauses = iter(_PAUSES)
        while True:
            try:
                response = await attempt(path, body)
            except aiohttp.ClientError as error:
                failure = f"{host} does not answer: {error}"
            else:
                has_answered = True
                if response.status in _DENIED:
                    raise TrimtabError(f"{host} refuses the request: {response.error_message}")
                if response.status not in _BUSY:
                    return response
                failure = f"{host} keeps answering with status {response.status}: {response.error_message}"
            pause = next(pauses, None)
            if pause is None or not has_answered:  # A server that has never answered is likely a wrong address.
                raise TrimtabError(failure)
            await asyncio.sleep(pause)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # A reply may take any time.
    ) as session:
        yield post
