"""A server of OpenAI's API on loopback, whose faults a test scripts."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer

from tests.http_thread import QuietHandler, serving_in_a_thread

BREAK = "break"  # Closes the connection, with no response.
HANG = "hang"


def error(status, message="It went wrong", **more):
    return status, {"error": {"message": message, **more}}


def reply(path, body, **more):
    """Its text is the request's, so that a test can tell whose it is."""
    text = body.get("prompt") or body.get("input") or body["messages"][-1]["content"]
    if path == "/v1/responses":
        return 200, {"output": [{"type": "message", "content": [{"text": text}]}], "error": None, **more}
    choice = {"text": text} if path == "/v1/completions" else {"message": {"content": text}}
    return 200, {"choices": [choice | {"finish_reason": "stop"}], **more}


class StandIn(ThreadingHTTPServer):
    """`answer` gets a path and a body, and returns a status with a body, BREAK, HANG, or None for the usual reply."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answer = lambda path, body: None
        self.is_frozen = False
        self.bodies = []
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def prompts(self):
        """Those that were sent since the last call."""
        bodies, self.bodies = self.bodies, []
        return [body["prompt"] for body in bodies]


class _Handler(QuietHandler):
    def do_GET(self):
        self._respond(error(404, "No such route"))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with self.server.lock:
            self.server.bodies.append(body)
        self._respond(self.server.answer(self.path, body) or reply(self.path, body))

    def _respond(self, outcome):
        if outcome == HANG or self.server.is_frozen:
            self.server.closing.wait()
        elif outcome != BREAK:
            status, body, *headers = outcome
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(ConnectionError):
                self.send_whole(status, data, headers)


@contextmanager
def stand_in():
    with StandIn() as server, serving_in_a_thread(server):
        try:
            yield server
        finally:
            server.closing.set()
