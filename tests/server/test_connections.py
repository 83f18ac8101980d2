import socket
from contextlib import suppress

from tests.server.conftest import TEXT

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def connect(server, first=b""):
    connection = socket.create_connection((server.client.base_url.host, server.client.base_url.port), timeout=30)
    connection.sendall(first)
    return connection


def read_reply(connection):
    reply = b""
    while not reply.endswith(b"}"):
        reply += connection.recv(4096) or b"closed}"
    return reply


def test_a_connection_that_never_finishes_its_headers_is_closed(rig):
    server = rig(limits={"stall_seconds": 1})
    with connect(server) as silent, connect(server, HEALTH[:-2]) as partial, connect(server, HEALTH) as used:
        read_reply(used)
        used.sendall(b"\r\n")  # It ends the keep-alive timeout, and begins no request.
        assert [connection.recv(1) for connection in (silent, partial, used)] == [b"", b"", b""]


def test_trickling_headers_does_not_put_off_the_deadline(rig):
    with connect(rig(limits={"stall_seconds": 1}), HEALTH[:-2] + b"X-Slow: ") as slow:
        slow.settimeout(0.1)
        for _ in range(300):
            try:
                slow.sendall(b"a")
                with suppress(TimeoutError):
                    assert slow.recv(1) == b""
                    return
            except ConnectionError:
                return
    raise AssertionError("the connection stayed open")


def test_a_slow_reply_and_an_idle_connection_outlast_the_deadline(rig):
    server = rig(limits={"stall_seconds": 1})
    with connect(server, HEALTH) as idle:
        read_reply(idle)
        with server.engine.held():
            waiting = server.send_unread(TEXT, {"prompt": "Say:"})
            with connect(server) as silent:
                assert silent.recv(1) == b""
        with waiting:
            assert read_reply(waiting).startswith(b"HTTP/1.1 200")
        idle.sendall(HEALTH)
        assert read_reply(idle).startswith(b"HTTP/1.1 200")
