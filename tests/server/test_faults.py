import json
import threading

import numpy as np
import pytest

from tests.server.conftest import CHAT, HELLO, TEXT, message
from trimtab import GenerationError


def test_an_engine_error_is_a_500_with_its_cause_and_the_server_goes_on(rig):
    server = rig()
    server.engine.fault = lambda call: call.kind == "prefill" and GenerationError("the KV cache is full")
    for stream in (False, True):
        reply = server.complete(stream=stream)
        assert (reply.status_code, message(reply)) == (500, "the KV cache is full")
    server.engine.fault = None
    assert server.complete().json()["choices"][0]["text"] == "Hello there"


def test_a_stream_that_breaks_ends_with_an_error_and_no_finish(rig):
    server = rig()
    server.engine.break_reply(GenerationError("the KV cache is full"))
    *chunks, last = [json.loads(line[5:]) for line in server.complete(stream=True).text.split("\n\n") if line]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "Hello"
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert last["error"]["message"] == "the KV cache is full"


def test_nan_logits_are_the_servers_fault_and_an_empty_mask_the_clients(rig):
    server = rig()
    assert server.complete(regex="a", banned_tokens=[ord("a")]).status_code == 400
    server.engine.logits = lambda tokens: np.full(len(server.model.tokenizer), np.nan)
    reply = server.complete()
    assert (reply.status_code, "NaN" in message(reply)) == (500, True)


def test_a_failing_chat_template_is_named(rig):
    reply = rig(chat_template="{{ raise_exception('roles must alternate') }}").client.post(CHAT, json=HELLO)
    assert (reply.status_code, "roles must alternate" in message(reply)) == (400, True)


@pytest.mark.parametrize("place", ["engine", "planner"])
def test_a_surprise_reaches_the_log_and_not_the_reply(rig, caplog, monkeypatch, place):
    def fail(*arguments):
        raise OSError("/home/someone/model.gguf")

    server = rig()
    monkeypatch.setattr(*{"engine": (server.engine, "fault"), "planner": (server.model.planner, "plan")}[place], fail)
    reply = server.complete()
    assert (reply.status_code, "OSError" in message(reply), "/home" in reply.text) == (500, True, False)
    assert "/home/someone" in caplog.text


def test_a_closed_model_is_alive_but_not_ready(rig):
    server = rig()
    assert server.client.get("/ready").json() == {"status": "ok"}
    server.model.close()
    statuses = [server.client.get("/health"), server.client.get("/ready"), server.complete()]
    assert [reply.status_code for reply in statuses] == [200, 503, 503]


def test_a_fast_stream_keeps_nothing_back_while_the_engine_stalls(rig):
    server, resume = rig("abcdef"), threading.Event()
    server.engine.fault = lambda call: call.tokens == (ord("e"),) and not resume.wait(60) and TimeoutError()
    with server.client.stream("POST", TEXT, json={"prompt": ">", "stream": True}) as reply:
        lines = reply.iter_lines()
        assert any('"text":"e"' in line for line in lines)
        resume.set()
        assert "data: [DONE]" in list(lines)
