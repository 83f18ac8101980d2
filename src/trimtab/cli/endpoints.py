"""Where the commands send their requests: a server, or the same application inside this process."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from trimtab.core.durations import seconds_to_wait
from trimtab.errors import TrimtabError, UnavailableError, bad_field, brief

if TYPE_CHECKING:
    import aiohttp
    from starlette.types import ASGIApp, Message

    from trimtab.apis.upstream import Upstream
    from trimtab.server.backend import Backend
    from trimtab.server.specs import ModelSpec

KEY_VARIABLE = "TRIMTAB_API_KEY"
_PAUSES = (0.5, 1, 2, 4, 8, 16, 30)  # Seconds before each new try: a minute in all, as a restart may take.
_TRIES_AMID_ANSWERS = 4  # For a request that fails while the server answers others.
_LONGEST_PAUSE = 60  # Whatever Retry-After says.
_REPLY_SECONDS = 1800
_QUIET_SECONDS = 30  # After so long with no reply, a server has as long again to show that it is alive.
_BUSY = (429, 503)
_PASSING = (408, 409, 429)
_DENIED = (401, 402, 407)
_REQUESTS_PER_SLOT = 2  # One waits for each slot, so that none is idle.
_FEWEST_REMOTE = 16
_MOST_REMOTE = 256
_log = logging.getLogger(__name__)


class Response(NamedTuple):
    status: int
    request_id: str | None
    body: Any  # Text, if it is not JSON.
    retry_after: int = 0  # Seconds.
    data: bytes = b""  # The body as it came, which may be a stream.

    @property
    def is_passing_fault(self) -> bool:
        return self.status >= 500 or self.status in _PASSING

    @property
    def error_message(self) -> str:
        error = self.body.get("error", self.body) if isinstance(self.body, dict) else self.body
        return str(error.get("message", error) if isinstance(error, dict) else error)[:500]


class NoReplyError(TrimtabError):
    """One request got nothing that can be read. Another request, or a later try, may fare better."""


class _AwayError(NoReplyError):
    """No connection is made, which no request can be the cause of."""


class _TooSlowError(NoReplyError):
    """The time limit has passed."""


def _is_object(body: object) -> bool:
    return isinstance(body, dict)


class Endpoint(Protocol):
    concurrency: int  # How many requests in flight keep it busy.
    is_trimtab: bool

    async def post(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str], is_whole: Callable[[Any], bool] = ...
    ) -> Response:
        """`is_whole` judges the body of a 200. Any error but NoReplyError means that no request can be answered."""


def in_process(spec: ModelSpec) -> AbstractAsyncContextManager[Endpoint]:
    """Loads the model now, outside the event loop, where Ctrl-C can stop that. Leaving the block frees it."""
    from trimtab.server.limits import Limits
    from trimtab.server.opening import local_backend

    stack = ExitStack()
    backend = stack.enter_context(local_backend(spec, None, limits=Limits(queue=sys.maxsize)))  # The caller bounds it.

    @asynccontextmanager
    async def running() -> AsyncIterator[Endpoint]:
        with stack:
            async with over_backend(backend) as endpoint:
                yield endpoint

    return running()


@asynccontextmanager
async def over_backend(backend: Backend) -> AsyncIterator[Endpoint]:
    from trimtab.local.job import one_call
    from trimtab.server.app import create_app
    from trimtab.server.service import Service

    with _without_request_lines(), one_call():  # No one else waits, so no prompt need yield to a reply.
        await backend.start()
        try:
            yield _InProcess(create_app(Service(backend)), _REQUESTS_PER_SLOT * backend.served.slots)
        finally:
            await backend.close()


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

    is_trimtab = True

    def __init__(self, app: ASGIApp, concurrency: int) -> None:
        self._app = app
        self.concurrency = concurrency

    async def post(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str], is_whole: Callable[[Any], bool] = bool
    ) -> Response:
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
        response = Response(head["status"], request_id, _parsed(b"".join(piece["body"] for piece in pieces)))
        if response.status == UnavailableError.status:
            raise TrimtabError(response.error_message)
        return response


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return data[:500].decode(errors="replace")


def server_root(url: str, argument: str = "--server") -> str:
    """An address may be given as OpenAI's clients take it, with /v1 at its end."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise bad_field(argument, url, "must be an address such as http://127.0.0.1:8080")
    return url.rstrip("/").removesuffix("/v1")


@asynccontextmanager
async def remote(
    url: str, model: str | None = None, timeout: float | None = None, upstream: type[Upstream] | None = None
) -> AsyncIterator[RemoteEndpoint]:
    """`upstream` says which headers the server wants, if not OpenAI's."""
    import aiohttp

    headers = dict(upstream.headers) if upstream else {}
    if key := os.environ.get(KEY_VARIABLE):
        key_header = upstream.key_header if upstream else None
        headers |= {key_header: key} if key_header else {"authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=timeout or _REPLY_SECONDS, sock_connect=30),
    ) as session:
        endpoint = RemoteEndpoint(session, server_root(url), timeout or _QUIET_SECONDS)
        await endpoint.look_up(model)
        yield endpoint


@dataclass
class _Silence:
    """The time since a server's last answer, which is a response that is no passing fault."""

    timeouts: int = 0
    was_reported: bool = False
    outlasted_pauses: bool = False  # A request has used up all of its tries in it, so the others get one each.


class RemoteEndpoint:
    """From the top down: `post` tries again, `_attempt` judges a response, `_watched` waits, and `_request` sends."""

    def __init__(self, session: aiohttp.ClientSession, root: str, health_seconds: float) -> None:
        self.concurrency = _FEWEST_REMOTE
        self.is_trimtab = False
        self._session = session
        self._root = root
        self._host = urlsplit(root).netloc.rpartition("@")[2]
        self._health_seconds = health_seconds
        self._was_reached = False
        self._silence = _Silence()  # Each answer starts a new one.

    async def look_up(self, model: str | None) -> None:
        """Trimtab and llama-server say how many slots they have."""
        with suppress(NoReplyError, ValueError, TypeError, LookupError):
            models = await self._watched("GET", "/v1/models")
            self.is_trimtab = models.body["data"][0]["owned_by"] == "trimtab"
        with suppress(NoReplyError, ValueError, TypeError, LookupError):
            props = await self._watched("GET", "/props", params={"model": model} if model else {})
            wanted = _REQUESTS_PER_SLOT * int(props.body["total_slots"])
            self.concurrency = min(max(wanted, _FEWEST_REMOTE), _MOST_REMOTE)

    async def get(self, path: str) -> Response:
        return await self._watched("GET", path)

    async def post(
        self,
        path: str,
        body: Mapping[str, Any],
        headers: Mapping[str, str],
        is_whole: Callable[[Any], bool] = _is_object,
    ) -> Response:
        silence = self._silence
        tries = 0
        while True:
            tries += 1
            asked_pause = 0
            try:
                response = await self._attempt(path, body, headers, is_whole)
            except _TooSlowError:
                raise
            except _AwayError as error:
                # If it was never reached, the address is likely wrong.
                if not (self._was_reached and self._may_retry(tries, silence, is_busy=True)):
                    raise TrimtabError(str(error)) from None
            except NoReplyError:
                if not self._may_retry(tries, silence, is_busy=False):
                    raise
            else:
                is_busy = response.status in _BUSY
                if not (response.is_passing_fault and self._may_retry(tries, silence, is_busy=is_busy)):
                    return response
                asked_pause = min(response.retry_after, _LONGEST_PAUSE)
            await asyncio.sleep(max(_PAUSES[tries - 1], asked_pause))

    def _may_retry(self, tries: int, began_in: _Silence, *, is_busy: bool) -> bool:
        """Where others are answered meanwhile, the fault is likely this request's, and waiting would not help."""
        if tries > len(_PAUSES):
            began_in.outlasted_pauses = True
            return False
        is_singled_out = self._silence is not began_in and not is_busy
        if is_singled_out and tries >= _TRIES_AMID_ANSWERS:
            return False
        return not self._silence.outlasted_pauses

    async def _attempt(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str], is_whole: Callable[[Any], bool]
    ) -> Response:
        response = await self._watched("POST", path, json=body, headers=headers)
        if response.status in _DENIED:
            raise TrimtabError(f"{self._host} refuses the request: {response.error_message}")
        if response.status == 200 and not is_whole(response.body):
            raise NoReplyError(f"{self._host} answered {path} with what is no reply: {brief(response.error_message)}")
        if not response.is_passing_fault:
            self._silence = _Silence()
        return response

    async def _watched(self, method: str, path: str, **options: Any) -> Response:
        """A reply may rightly take long, so a frozen server is told from a slow one by asking it something else."""
        request = asyncio.ensure_future(self._request(method, path, **options))
        try:
            while not request.done():
                silence = self._silence
                await asyncio.wait([request], timeout=_QUIET_SECONDS)
                if request.done() or self._silence is not silence:
                    continue
                self._report(silence)
                if not await self._is_alive() and not request.done() and self._silence is silence:
                    raise TrimtabError(f"{self._host} seems frozen: it answers nothing, not even /health")
            return request.result()
        finally:
            request.cancel()

    def _report(self, silence: _Silence) -> None:
        if not silence.was_reported:
            silence.was_reported = True
            limit = self._session.timeout.total
            _log.warning("No reply from %s for %g s. The time limit is %g s.", self._host, _QUIET_SECONDS, limit)

    async def _is_alive(self) -> bool:
        """Any response will do, and even a refused connection: a server that is shutting down may still reply."""
        try:
            await asyncio.wait_for(self._request("GET", "/health"), self._health_seconds)
        except (TimeoutError, _TooSlowError):
            return False
        except NoReplyError:
            pass
        return True

    async def _request(self, method: str, path: str, **options: Any) -> Response:
        import aiohttp

        try:
            async with self._session.request(method, self._root + path, allow_redirects=False, **options) as reply:
                data = await reply.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise _AwayError(f"{self._host} does not answer: {error}") from None
        except TimeoutError:
            self._silence.timeouts += 1
            kind = TrimtabError if self._silence.timeouts > self.concurrency else _TooSlowError
            raise kind(f"{self._host} gave no reply within the time limit, {self._session.timeout.total:g} s") from None
        except aiohttp.ClientError as error:
            self._was_reached = True
            raise NoReplyError(f"the connection to {self._host} broke: {error}") from None
        self._was_reached = True
        body = _parsed(data) if data else reply.reason
        pause = seconds_to_wait(reply.headers.get("retry-after")) or 0
        return Response(reply.status, reply.headers.get("x-request-id"), body, pause, data)
