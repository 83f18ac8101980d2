"""An upstream that is down, slow, busy or broken; and a client that leaves."""

import asyncio
import socket
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from tests.gateway import wire
from tests.gateway.stand_in import CUT, HANG, HELLO, Driver, Reply, StandIn, only
from trimtab import Knobs, RequestError
from trimtab.core.durations import seconds_to_wait
from trimtab.core.events import Delta, Finish
from trimtab.core.request import Request
from trimtab.errors import ModelError, OverloadedError, UpstreamError
from trimtab.server.gateway import transport

ERRORS = {
    "vllm": wire.event({"error": {"message": "it broke", "type": "InternalServerError", "code": 500}}) + wire.DONE,
    "sglang": wire.event({"error": {"object": "error", "message": "it broke", "code": 500}}) + wire.DONE,
    "openai": wire.event({"error": {"message": "it broke", "type": "server_error", "code": None}}),
    "tgi": wire.event({"error": "it broke", "error_type": "generation"}),
    "llamacpp": b'error: {"code": 500, "message": "it broke", "type": "server_error"}\n\n',
    "ollama": wire.line({"error": "it broke"}),
}


def failure(gateway, prompt="Hello", **knobs):
    with pytest.raises(UpstreamError) as raised:
        gateway.ask(prompt, **knobs)
    assert gateway.gateway.gauges() == {"waiting": 0, "running": 0}
    return raised.value


@pytest.mark.parametrize("prompt", ["Hello", HELLO], ids=["text", "chat"])
def test_a_broken_stream_is_an_error_after_its_text(upstream, gateway, dialect, prompt):
    half = b'data: {"choices": [{"te'
    endings = [[], [CUT], [half], [half, CUT], [half + b"\n\n"], [wire.DONE], [b"data: [1]\n\n"], [ERRORS[dialect]]]
    for ending in endings:
        upstream.replies.append(Reply(lambda events, ending=ending: [*events[:2], *ending]))
        error = failure(gateway, prompt)
        events = [event for _, event in gateway.events]
        assert error.status == 502
        assert not any(isinstance(event, Finish) for event in events)
        assert CUT in ending or "".join(event.text for event in events if isinstance(event, Delta)).startswith("Rain")
    assert "it broke" in str(error)
    assert len(upstream.seen) == len(endings)  # None was tried again.


@only("vllm")
@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply([wire.delta("abort"), wire.DONE]), "ended early: abort"),
        (Reply([wire.delta("content_filter"), wire.DONE]), "ended early: content_filter"),
        (Reply([wire.delta(content=5)]), "malformed choices.0.delta.content"),
        (Reply([wire.delta(tool_calls=[{"function": {"arguments": "{}"}}])]), "without a name"),
        (Reply([b'data: {"choices": [{"logprobs": {"content": [{"logprob": NaN}]}}]}\n\n']), "malformed"),
        (Reply([b"<html>Welcome</html>"]), "cut off"),
        (Reply([]), "cut off"),
        (Reply([b"SSH-2.0\r\n\r\n", CUT], status=None), "not HTTP"),
        (Reply([b"data: ", *[b"a" * 600] * 2, HANG]), "more than 1000 bytes"),
    ],
)
def test_a_reply_that_is_no_stream_fails_before_any_event(upstream, gateway, reply, words, monkeypatch):
    monkeypatch.setattr(transport, "LARGEST_EVENT", 1000)
    upstream.replies.append(reply)
    assert words in str(failure(gateway, HELLO))
    assert gateway.events == [] or "without a name" in words


@only("vllm")
@pytest.mark.parametrize(
    ("status", "body", "expected", "tries"),
    [
        (400, {"error": {"message": "bad"}}, (400, "upstream_refused"), 1),
        (400, {"object": "error", "message": "maximum context length is 4"}, (400, "context_length_exceeded"), 1),
        (422, {"error": "`inputs` tokens + `max_new_tokens` must be <= 4"}, (400, "context_length_exceeded"), 1),
        (401, {"error": "no"}, (502, "upstream_denied"), 1),
        (404, {"detail": "Not Found"}, (502, "upstream_not_found"), 1),
        (429, {"error": "busy"}, (429, "overloaded"), 3),
        (500, "Traceback", (502, "upstream_error"), 1),
        (502, "Bad Gateway", (502, "upstream_error"), 3),
        (503, {"error": {"message": "Loading model"}}, (503, "unavailable"), 3),
        (504, "Gateway Timeout", (502, "upstream_error"), 1),
    ],
)
def test_statuses_and_which_are_retried(upstream, gateway, status, body, expected, tries):
    upstream.replies += [Reply([wire.line(body)], status)] * 3
    error = failure(gateway)
    assert ((error.status, error.code), len(upstream.seen), gateway.events) == (expected, tries, [])


@only("tgi")
@pytest.mark.parametrize(("kind", "status"), [("validation", 400), ("overloaded", 429)])
def test_an_error_as_the_first_event_is_an_http_error(upstream, gateway, kind, status):
    upstream.replies.append(Reply([wire.event({"error": "no", "error_type": kind})]))
    assert (failure(gateway).status, gateway.events) == (status, [])


@only("vllm")
def test_a_retry_sends_the_same_body_after_the_wait_that_was_asked(upstream, gateway, monkeypatch):
    waits, own = [], SimpleNamespace(**vars(asyncio))  # Other tests' servers are still running, and sleep too.
    own.sleep = lambda seconds: waits.append(seconds) or asyncio.sleep(0)
    monkeypatch.setattr(transport, "asyncio", own)
    upstream.replies += [Reply([CUT], status=None), Reply(status=429, headers={"Retry-After": "3"})]
    assert gateway.ask().text == "Rain falls 🌧"
    assert ([seen.body for seen in upstream.seen], waits) == ([upstream.body] * 3, [0, 3])


@only("vllm")
def test_a_long_wait_is_left_to_the_client(upstream, gateway):
    upstream.replies.append(Reply(status=503, headers={"Retry-After": "120"}))
    assert (failure(gateway).retry_after, len(upstream.seen)) == (120, 1)


def test_retry_after_forms(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1e9)
    forms = ["2", "0.2", "-1", formatdate(1e9 + 30, usegmt=True), formatdate(0), "soon", "inf", "nan", "", None]
    assert list(map(seconds_to_wait, forms)) == [2, 1, 0, 30, 0, None, None, None, None, None]


@only("vllm")
def test_a_redirect_is_not_followed(upstream, gateway):
    with StandIn("vllm") as elsewhere:
        upstream.replies.append(Reply(status=307, headers={"Location": elsewhere.url + wire.COMPLETIONS}))
        assert "redirect" in str(failure(gateway))
        assert not elsewhere.connections


@only("vllm")
@pytest.mark.parametrize("reply", [Reply([HANG], status=None), Reply(lambda events: [events[0], HANG])])
def test_silence_is_a_time_out_and_is_not_retried(upstream, connect, reply):
    gateway = connect(timeout=0.5)
    upstream.replies.append(reply)
    assert failure(gateway).status == 504
    assert upstream.dropped.acquire(timeout=30)
    assert len(upstream.seen) == 1


@only("vllm")
@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("begun", [False, True])
def test_a_client_that_leaves_ends_its_streams_and_frees_their_room(upstream, connect, n, begun):
    gateway = connect(most_running=n)
    upstream.replies += [Reply(lambda events: [events[0], HANG]) if begun else Reply([HANG], status=None)] * n
    held = {"waiting": 0 if begun else n, "running": n if begun else 0}

    async def leave():
        task = asyncio.create_task(gateway.gather(Request("Hello", Knobs(n=n))))
        async with asyncio.timeout(30):
            while len(upstream.seen) < n or gateway.gateway.gauges() != held:
                await asyncio.sleep(0.002)
        with pytest.raises(OverloadedError):
            await gateway.gather(Request("Hello", Knobs(n=n)))
        if n > 1:  # A batch shuts nobody out.
            assert (await gateway.gather(Request("Hello")))[0].text == "Rain falls 🌧"
        task.cancel()
        await asyncio.wait([task])

    gateway.run(leave())
    assert all(upstream.dropped.acquire(timeout=30) for _ in range(n))
    assert gateway.ask().text == "Rain falls 🌧"


@only("vllm")
def test_one_failed_choice_ends_the_others(upstream, gateway):
    upstream.replies += [Reply([HANG]), Reply(status=500)]
    failure(gateway, n=2)
    assert upstream.dropped.acquire(timeout=30)


@only("vllm")
@pytest.mark.parametrize("n", [1, 2])
def test_a_reader_that_stalls_holds_the_upstream_back(upstream, gateway, n):
    sent = []

    def endless(events):
        while True:
            sent.append(1)
            yield wire.event({"choices": [{"text": "a" * 2**16}]})

    async def stall():
        batches = gateway.generate(Request("Hello", Knobs(n=n)))
        await anext(batches)
        count = 0
        while count < len(sent) < 2000:
            count = len(sent)
            await asyncio.sleep(0.1)
        await batches.aclose()

    upstream.replies += [Reply(endless)] * n
    gateway.run(stall())
    assert len(sent) < 2000  # The sockets' own buffers hold some hundreds.


@only("llamacpp")
def test_an_upstream_that_is_down_at_the_start_may_come_up(dialect, caplog):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with Driver(f"http://127.0.0.1:{port}", dialect) as gateway:
            assert not gateway.run(gateway.gateway.ready())
            assert "connection refused" in str(failure(gateway))
            assert caplog.text.count("Not ready") == 1
            with pytest.raises(RequestError, match="top_a"):
                gateway.ask(top_a=0.5)
            reserved.close()
            with StandIn(dialect, port):
                assert gateway.ask().text == "Rain falls 🌧"
                assert gateway.gateway.served.name == wire.MODEL
                assert gateway.run(gateway.gateway.ready())


def test_readiness_follows_the_upstream(upstream, gateway):
    pages = upstream.pages
    upstream.pages = dict.fromkeys(pages, Reply(status=503))
    assert not gateway.run(gateway.gateway.ready())
    upstream.pages = pages
    assert gateway.run(gateway.gateway.ready())


@only("ollama")
def test_an_ollama_that_is_still_pulling_its_model_is_not_ready(upstream, connect):
    upstream.pages["/api/tags"] = {"models": []}
    gateway = connect(model=wire.MODEL)
    assert not gateway.run(gateway.gateway.ready())
    upstream.pages = wire.pages("ollama")
    assert gateway.run(gateway.gateway.ready())


@pytest.mark.parametrize("status", [403, 404])
def test_a_router_with_only_the_generating_routes_will_do(upstream, connect, status):
    upstream.pages = dict.fromkeys(upstream.pages, Reply(status=status))
    gateway = connect(model="mine")
    assert gateway.run(gateway.gateway.ready())
    assert (gateway.ask(max_tokens=5).text, gateway.gateway.served.name) == ("Rain falls 🌧", "mine")


@only("vllm", "ollama")
def test_the_model_must_be_there_and_named_if_there_are_several(upstream, connect):
    upstream.pages["/v1/models"] = {"data": [{"id": "a:latest"}, {"id": "b"}]}
    upstream.pages["/api/tags"] = {"models": [{"name": "a:latest"}, {"name": "b"}]}
    with pytest.raises(ModelError, match="several models, so name one; it has a:latest, b"):
        connect()
    with pytest.raises(ModelError, match="no model 'c'"):
        connect(model="c")
    connect(model="b").ask()
    assert upstream.body["model"] == "b"
