"""Listening on a port, and shutting down without losing a reply."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from trimtab.errors import TrimtabError
from trimtab.server.app import create_app
from trimtab.server.connection import with_header_timeout
from trimtab.server.service import Service

_KEEP_ALIVE = 75  # Seconds. Longer than clients and load balancers keep an idle connection, so that they close first.
_ABORT_SECONDS = 3  # In which replies that were aborted can send their error.
_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a taken one shows before a model is loaded."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]  # The rest repeats the address.
        if error.errno == errno.EADDRINUSE:
            cause = "it is taken; choose another with --port"
        raise TrimtabError(f"cannot listen on port {port} of {host}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    _allow_many_connections()
    return listener


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files would run out before the queue is full."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard), hard))


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Once told to exit, it takes no new connection and gives unfinished requests `drain_seconds`."""

    def __init__(self, service: Service, listener: socket.socket, drain_seconds: float) -> None:
        config = uvicorn.Config(
            create_app(service),
            interface="asgi3",
            http=with_header_timeout(service.limits.stall_seconds),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=int(drain_seconds) + _ABORT_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._listener = listener
        self._drain_seconds = drain_seconds

    def run_until_told(self) -> None:
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        url = url_of(self._listener)
        await service.models.start()
        if not service.access.api_keys and not ipaddress.ip_address(self._listener.getsockname()[0]).is_loopback:
            _log.warning("Anyone who can reach %s can use the model. Set TRIMTAB_API_KEY to require a key.", url)
        await super().startup(sockets)
        names = ", ".join(model.name for model in service.models.listing())
        _log.info("Serving %s at %s (the playground; OpenAI's API is under /v1)", names, url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        service.draining = True
        if service.generating:
            _log.info("Finishing %d requests, for %g seconds at most", len(service.generating), self._drain_seconds)
        deadline = asyncio.get_running_loop().call_later(self._drain_seconds, service.abort)
        await super().shutdown(sockets)
        deadline.cancel()
        service.abort()  # A second Ctrl-C has left some.
        await service.models.close()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again after draining, and so make a clean stop look like a kill."""
        with super().capture_signals():
            yield
            self._captured_signals.clear()
