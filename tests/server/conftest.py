import json
import socket
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.server.limits import Limits

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}


class Rig:
    """A server over a scripted engine, and a client of it."""

    def __init__(self, model, client):
        self.model, self.engine, self.client = model, model.engine, client

    def complete(self, **fields):
        return self.client.post(TEXT, json={"prompt": "Say:", "max_tokens": 8, **fields})

    def connect(self, head, body=b""):
        """Send bytes and read nothing, through small buffers."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(30)
        connection.connect((self.client.base_url.host, self.client.base_url.port))
        connection.sendall(f"{head}\r\nHost: localhost\r\n\r\n".encode() + body)
        return connection

    def send_unread(self, path, body):
        data = json.dumps(body).encode()
        return self.connect(f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}", data)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"trimtab_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.fixture
def rig():
    with ExitStack() as stack:

        def start(reply="Hello there", *, limits=None, service=None, **options):
            model = stack.enter_context(scripted_model(reply, **options))
            url = stack.enter_context(serve(model, Limits(**limits or {}), **service or {}))
            return Rig(model, stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False)))

        yield start


def message(response):
    return response.json()["error"]["message"]
