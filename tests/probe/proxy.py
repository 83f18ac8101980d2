"""A proxy on loopback, which tampers as a test tells it to."""

import json
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import httpx

from tests.http_thread import QuietHandler, serving_in_a_thread


class Proxy(ThreadingHTTPServer):
    """`edit` changes a body in place, or returns a status, a body and headers to answer with. `alter` changes a reply.

    A request that is left without a seed gets its number, so that a test goes the same way each time.
    """

    def __init__(self, client):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.client = client
        self.edit = lambda body: None
        self.alter = lambda data: data
        self.bodies = []
        self.headers = None  # The last request's.

    def drop(self, *fields):
        def edit(body):
            for field in fields:
                body.pop(field, None)

        self.edit = edit

    def add(self, **fields):
        self.edit = lambda body: body.update(fields)


class _Handler(QuietHandler):
    def do_GET(self):
        self._pass_on(self.server.client.get(self.path))

    def do_POST(self):
        proxy = self.server
        data = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(data)
        proxy.bodies.append(json.loads(data))
        proxy.headers = self.headers
        if own := proxy.edit(body):
            status, reply, *headers = own
            return self.send_whole(status, json.dumps(reply).encode(), headers)
        body.get("options", body).setdefault("seed", len(proxy.bodies))
        return self._pass_on(proxy.client.post(self.path, json=body))

    def _pass_on(self, reply):
        self.send_whole(reply.status_code, self.server.alter(reply.content))


@contextmanager
def proxy_for(url):
    client = httpx.Client(base_url=url, timeout=600, trust_env=False)
    with client, Proxy(client) as proxy, serving_in_a_thread(proxy):
        yield proxy
