import json

import pytest

from tests.server.conftest import CHAT, HELLO, TEXT, message

GOOD = json.dumps(HELLO)


def test_a_body_is_read_as_users_send_it(rig):
    client = rig().client
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        reply = client.post(CHAT + "/", content=GOOD.encode(encoding), headers={"content-type": "text/plain"})
        assert reply.json()["choices"][0]["message"]["content"] == "Hello there"


def test_a_broken_body_is_a_400_with_the_cause(rig):
    client = rig().client
    causes = {
        b"": "not valid JSON",
        GOOD[:-3].encode(): "not valid JSON",
        b'{"prompt": "caf\xe9"}': "not valid UTF-8, at byte 15",
        b"[1]": "must be a JSON object",
        b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}": "thousands of digits",
        b'{"prompt": "a", "top_p": 0.5, "top_p": 0.9}': "'top_p' appears twice",
        b'{"prompt": "a", "temperature": NaN}': "temperature=nan",
        b'{"prompt": "a", "metadata": {"x": 1e999}}': "1e999, which is not a finite number",
        b'{"prompt": "a \\ud83d"}': "surrogate",
        b'{"prompt": "a", "top_p\\ud83d": 1}': "did you mean top_p",
        b'{"prompt": ' + b"[" * 200 + b"]" * 200 + b"}": "201 levels deep",
        b'{"prompt": ' + b"[" * 50_000 + b"]" * 50_000 + b"}": "nested too deeply",
    }
    for body, cause in causes.items():
        reply = client.post(TEXT, content=body)
        assert (reply.status_code, cause in message(reply)) == (400, True), reply.text


def test_a_compressed_body_is_refused_by_name(rig):
    reply = rig().client.post(TEXT, content=b"\x1f\x8b", headers={"content-encoding": "gzip"})
    assert (reply.status_code, "gzip" in message(reply)) == (415, True)


def test_a_large_body_is_refused_before_it_is_sent(rig):
    with rig().connect(f"POST {TEXT} HTTP/1.1\r\nContent-Length: {2**30}") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_without_a_length_is_refused(rig):
    reply = rig(limits={"body_bytes": 1000}).client.post(TEXT, content=iter([b" " * 600] * 3))
    assert (reply.status_code, "--limit-body-bytes" in message(reply)) == (413, True)


def test_a_body_that_never_arrives_times_out(rig):
    with rig(limits={"stall_seconds": 1}).connect(f"POST {TEXT} HTTP/1.1\r\nContent-Length: 9", b"{") as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    ("method", "path", "status", "hint"),
    [
        ("POST", "/v1/v1/chat/completions", 404, "did you mean /v1/chat/completions?"),
        ("POST", "/v1/completion", 404, "did you mean /"),
        ("GET", "/playground/../__init__.py", 404, "/openapi.json"),
        ("GET", "/v1/completions", 405, "takes POST"),
    ],
)
def test_a_wrong_route_says_what_would_be_right(rig, method, path, status, hint):
    reply = rig().client.request(method, path)
    assert (reply.status_code, hint in message(reply)) == (status, True)
