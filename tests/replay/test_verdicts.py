import json
import logging
import time
from datetime import datetime

import pytest

from tests.gateway.stand_in import Reply, StandIn
from tests.replay.conftest import ask, lines_of
from tests.scripted import CHATML
from tests.serving import wait_until
from trimtab import GenerationError
from trimtab.server.gateway import Gateway
from trimtab.text import clock

DATED = "{{ strftime_now('%d %B %Y') }}" + CHATML
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


class NextYear(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.fromtimestamp(time.time() + 400 * 86400, tz)


def rewrite(file, kind, change):
    lines = list(map(json.loads, file.read_text().splitlines()))
    for line in lines:
        if kind in line:
            change(line[kind])
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize("has_date", [True, False])
def test_a_template_that_writes_the_date_replays_on_another_day(server, replay, file, monkeypatch, has_date):
    with server(record=True, chat_template=DATED) as client:
        first = client.post("/v1/chat/completions", json=CHAT).json()
    assert lines_of(file, "request")[0]["prompts"][0]["knobs"]["template_date"] == first["template_date"]
    if has_date:
        rewrite(file, "request", lambda request: request.update(time="2001-01-01T00:00:00+00:00"))
    else:
        rewrite(file, "request", lambda request: request["prompts"][0]["knobs"].pop("template_date"))
    monkeypatch.setattr(clock, "datetime", NextYear)
    with server(chat_template=DATED, strict=True) as client:
        unpinned = client.post("/v1/chat/completions", json=CHAT | {"seed": first["seed"]}).json()
        assert unpinned["choices"] != first["choices"]
        assert replay("--server", client.base_url).out.endswith("1 of 1 requests are identical.\n")


def test_a_request_without_output_is_not_called_identical(server, replay):
    with server(record=True) as client:
        ask(client, "scored", max_tokens=0, echo=True, logprobs=1)
    with server() as client:
        assert replay("--server", client.base_url).out.splitlines() == [
            "scored /v1/completions: not compared: it has no output",
            "0 of 1 requests are identical; 1 could not be compared.",
        ]


def test_a_request_that_failed_midway_is_compared_as_far_as_it_went(server, replay, file):
    with server(record=True, reply="Hello there") as client:
        client.engine.break_reply(GenerationError("the KV cache is full"))
        assert ask(client, "failed").status_code == 500
    assert lines_of(file, "request")[0]["error_status"] == 500
    for reply, verdict in (("Hello there", "identical as far as it went"), ("Bye", "differs at token 1")):
        with server(reply=reply) as client:
            assert replay("--server", client.base_url).out.startswith(f"failed /v1/completions: {verdict}")


def test_a_request_that_fails_as_it_did_is_not_said_to_fail_only_now(server, replay):
    with server(record=True) as client:
        assert ask(client, "stuck", regex="[ab][cd]", banned_tokens=[ord("c"), ord("d")]).status_code == 400
    with server() as client:
        assert "not compared: it fails with status 400, as it did" in replay("--server", client.base_url).out


def test_a_plain_reply_whose_client_left_is_recorded_as_far_as_it_went(server, file):
    with server(record=True, draft="off") as client:
        client.engine.delay = 0.01
        with client.rig.send_unread("/v1/completions", {"prompt": "a", "max_tokens": 900}):
            wait_until(lambda: client.engine.evaluated("decode") > 5)
        wait_until(lambda: '"ending":null' in file.read_text())
    assert len(lines_of(file, "request")[0]["prompts"][0]["choices"][0]["tokens"]) >= 5


def test_a_template_that_played_no_part_is_no_cause(server, replay):
    with server(record=True, reply="Hello there") as client:
        ask(client, "raw")
        client.post("/v1/chat/completions", json=CHAT)
    with server(reply="Hello world", chat_template=CHATML + "{# Edited. #}") as client:
        _, of_completion, _, of_chat, _ = replay("--server", client.base_url).out.splitlines()
    assert of_completion.startswith("  cause: unknown; nothing in the fingerprint has changed")
    assert of_chat == "  cause: the chat template changed"


def test_the_cause_is_that_of_the_prompt_that_differs(server, replay, file):
    with server(record=True) as client:
        client.post("/v1/completions", json={"prompt": ["a", "b"]})
    rewrite(file, "request", lambda request: request["body"].update(prompt=["a", "bc"]))
    with server() as client:
        verdict, cause, _ = replay("--server", client.base_url).out.splitlines()
    assert ("in prompt 2" in verdict, cause) == (True, "  cause: the prompt was 1 tokens, and is 2")


def test_a_seed_that_was_never_sent_is_not_logged_recorded_or_replayed(server, replay, file, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    with StandIn("openai") as upstream:
        with server(record=True, backend=Gateway(upstream.url, "openai", fresh_seeds=False)) as client:
            ask(client, "a")
        assert (lines_of(file, "request")[0]["prompts"][0]["seed"], "seed=" in caplog.text) == (None, False)
        upstream.texts = ["Snow"]
        for seed in (None, 0):  # A gateway once wrote 0 there.
            rewrite(file, "request", lambda request, seed=seed: request["prompts"][0].update(seed=seed))
            with server(backend=Gateway(upstream.url, "openai", fresh_seeds=False)) as client:
                cause = replay("--server", client.base_url).out.splitlines()[1]
            assert cause == "  cause: the upstream was sent no seed, so its text need not repeat"
        assert not any("seed" in seen.body for seen in upstream.seen)


def test_an_upstreams_new_fingerprint_is_a_cause_and_what_it_did_not_count_is_not_logged(server, replay, caplog):
    def answer(text):
        chunk = {"system_fingerprint": f"fp_{text}", "choices": [{"index": 0, "text": text, "finish_reason": "stop"}]}
        usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 1}}
        return Reply([f"data: {data}\n\n".encode() for data in (json.dumps(chunk), json.dumps(usage), "[DONE]")])

    caplog.set_level(logging.INFO, "trimtab")
    with StandIn("openai") as upstream:
        upstream.replies += [answer("Rain"), answer("Snow")]
        with server(record=True, backend=Gateway(upstream.url, "openai")) as client:
            ask(client, "a")
        with server(backend=Gateway(upstream.url, "openai")) as client:
            cause = replay("--server", client.base_url).out.splitlines()[1]
    assert (cause, "prompt=3 output=1 seed=" in caplog.text) == (
        "  cause: the upstream's own fingerprint changed",
        True,
    )
