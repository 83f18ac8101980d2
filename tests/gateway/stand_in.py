"""An upstream on loopback that says what a test tells it to, and a gateway that a test can call without a server."""

import asyncio
import json
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer
from typing import NamedTuple

import pytest

from tests.gateway import refusals, wire
from tests.http_thread import QuietHandler
from trimtab import Knobs
from trimtab.apis import UPSTREAM_NAMES
from trimtab.apis.route import Call
from trimtab.core.events import Result
from trimtab.core.request import Chat, Request
from trimtab.server.gateway import Gateway

TEXT_DIALECTS = [name for name in UPSTREAM_NAMES if name != "anthropic"]  # That one only chats: see test_anthropic.py.
HELLO = Chat([{"role": "user", "content": "Hello"}])
CUT, HANG = object(), object()  # Among a reply's chunks: drop the connection; or wait for the gateway to drop it.


def only(*dialects):
    return pytest.mark.parametrize("dialect", dialects)


@dataclass
class Reply:
    """`chunks` may be a function of the stream that `texts` would make. With no `status`, not even a head is sent."""

    chunks: object = ()
    status: int | None = 200
    headers: dict = field(default_factory=dict)


def refusing(message, status=400):
    return Reply([wire.line({"error": {"message": message}})], status)


class Seen(NamedTuple):
    path: str
    body: dict
    headers: dict
    port: int


class StandIn(ThreadingHTTPServer):
    """Requests to generate are kept in `seen`. They get the next of `replies`, or else a stream of `texts`."""

    request_queue_size = 512

    def __init__(self, dialect, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.dialect, self.url = dialect, f"http://127.0.0.1:{self.server_port}"
        self.pages, self.texts, self.length = wire.pages(dialect), ["Rain", " falls", " 🌧"], False
        self.replies, self.seen, self.dropped = deque(), [], threading.Semaphore(0)
        self.connections = set()
        self.plugin = None  # What vLLM's plug-in says of itself.
        self.rules = []  # Its model's, beside its API's: see refusals.py.

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    @property
    def body(self):
        return self.seen[0].body


class _Handler(QuietHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        self.server.connections.add(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        page = self.server.pages.get(self.path.partition("?")[0], Reply([b"Not Found"], 404))
        self._send(page if isinstance(page, Reply) else Reply([wire.line(page)]))

    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if path in server.pages:
            return self.do_GET()
        if refusal := wire.vllms_refusal(body, server.plugin):
            return self._send(Reply([wire.line({"error": {"message": refusal}})], 400))
        server.seen.append(Seen(self.path, body, dict(self.headers), self.client_address[1]))
        if refusal := refusals.of(server.dialect, body, server.rules):
            return self._send(refusing(refusal))
        reply = server.replies.popleft() if server.replies else Reply(list)
        chunks = reply.chunks
        if callable(chunks):
            chunks = chunks(wire.stream(path, body, server.texts, server.length))
        return self._send(Reply(chunks, reply.status, reply.headers))

    def _send(self, reply):
        if reply.status:
            self.send_response(reply.status)
            for name, value in {"Transfer-Encoding": "chunked", **reply.headers}.items():
                self.send_header(name, value)
            self.end_headers()
        for chunk in reply.chunks:
            if chunk is HANG:
                with suppress(ConnectionError):
                    self.rfile.read(1)
                self.server.dropped.release()
            if chunk in (HANG, CUT):
                self.close_connection = True
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk) if reply.status else chunk)
        self.wfile.write(b"0\r\n\r\n")


class Driver:
    """A started gateway, on an event loop that runs only while a test waits for it."""

    def __init__(self, url, dialect, **options):
        self.gateway, self._runner = Gateway(url, dialect, **options), asyncio.Runner()
        self.run, self.events = self._runner.run, []

    def __enter__(self):
        try:
            self.run(self.gateway.start())
        except BaseException:
            self._runner.close()
            raise
        return self

    def __exit__(self, *error):
        self.run(self.gateway.close())
        self._runner.close()

    def generate(self, *requests):
        return self.gateway.generate(Call(requests, reply=None, stream=True))

    async def gather(self, *requests):
        """Each request's result. `events` keeps what came, even if the call fails."""
        self.events = events = []
        async for batch in self.generate(*requests):
            events += batch
        return [Result.of(event for place, event in events if place == index) for index in range(len(requests))]

    def send(self, request):
        return self.run(self.gather(request))[0]

    def ask(self, prompt="Hello", **knobs):
        return self.send(Request(prompt, Knobs(**knobs)))
