import threading

import pytest

from tests.server.conftest import TEXT
from tests.serving import wait_until

LONG = {"prompt": "Say:", "max_tokens": 900}


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_request_stops_within_two_steps_whether_running_or_queued(rig, stream):
    server = rig(None, slots=1, draft="off")
    server.engine.delay = 0.02
    with server.send_unread(TEXT, LONG | {"stream": stream}) as running:
        wait_until(lambda: server.engine.evaluated("decode"))
        with server.engine.held():
            wait_until(server.engine.waiting.is_set)
            with server.send_unread(TEXT, LONG | {"prompt": "Queued", "stream": stream}):
                wait_until(lambda: server.model.worker.waiting == 1)
            running.close()
            wait_until(lambda: server.metric("requests_total", status="499") == 2)
            prefilled, decoded = server.engine.evaluated(), server.engine.evaluated("decode")
    wait_until(lambda: server.metric("running") == 0)
    assert server.engine.evaluated() == prefilled
    assert server.engine.evaluated("decode") <= decoded + 1
    assert server.metric("waiting") == 0


@pytest.mark.parametrize("limits", [{"unread_tokens": 5000}, {"stall_seconds": 1}])
def test_a_stalled_reader_is_dropped_and_holds_up_nobody(rig, limits):
    server = rig(slots=2, context=2**20, limits=limits)
    server.engine.logits = lambda tokens: [float(token == ord("a")) for token in range(len(server.model.tokenizer))]
    endless = {"prompt": "Say:", "max_tokens": 10**6, "temperature": 0, "trace": 100, "stream": True}
    with server.send_unread(TEXT, endless):
        wait_until(lambda: server.metric("running") == 1)
        assert server.complete(temperature=0).json()["choices"][0]["text"] == "a" * 8
        wait_until(lambda: server.metric("running") == 0)


def test_leaving_during_the_upload_is_no_failure(rig):
    server = rig()
    server.connect(f"POST {TEXT} HTTP/1.1\r\nContent-Length: 99", b"{").close()
    wait_until(lambda: server.metric("requests_total", route=TEXT))
    assert server.metric("requests_total", route=TEXT, status="499") == 1


def test_no_more_prompts_are_planned_for_a_client_that_has_left(rig, monkeypatch):
    server, planned, gone = rig(), [], threading.Event()
    plan = server.model.planner.plan

    def slow_plan(request):
        planned.append(request.prompt)
        gone.wait()
        return plan(request)

    monkeypatch.setattr(server.model.planner, "plan", slow_plan)
    with server.send_unread(TEXT, {"prompt": ["a"] * 50}):
        wait_until(lambda: planned)
    wait_until(lambda: server.metric("requests_total", status="499"))
    gone.set()
    server.complete()
    assert planned == ["a", "Say:"]


def test_a_large_plain_reply_is_not_kept_for_a_stalled_reader(rig):
    server, body = rig(limits={"stall_seconds": 1}), {"tokens": [256] * 600_000}
    with server.send_unread("/detokenize", body):
        wait_until(lambda: server.metric("requests_total", route="/detokenize"))
    assert server.metric("requests_total", route="/detokenize", status="408") == 1
    assert server.client.post("/detokenize", json=body).json()["content"] == "<|endoftext|>" * 600_000
