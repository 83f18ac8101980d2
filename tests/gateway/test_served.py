"""The gateway behind the real server: each client's dialect, in front of each upstream's."""

import json
from contextlib import ExitStack

import httpx
import ollama
import openai
import pytest

from tests.gateway import wire
from tests.gateway.stand_in import CUT, HANG, HELLO, TEXT_DIALECTS, Driver, Reply, StandIn, only
from tests.serving import serve
from trimtab import Knobs
from trimtab.core.request import Request
from trimtab.server.gateway import Gateway

TEXT = "Rain falls 🌧"
CHAT = {"model": wire.MODEL, "messages": HELLO.messages}
# A route, its body, and the key under which it counts the prompt.
STREAMS = [
    ("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True}}, "prompt_tokens"),
    ("/v1/completions", {"prompt": "a", "stream_options": {"include_usage": True}}, "prompt_tokens"),
    ("/v1/responses", {"input": "a"}, "input_tokens"),
    ("/generate", {"text": "a"}, "prompt_tokens"),
    ("/generate_stream", {"inputs": "a", "parameters": {"details": True}}, "input_length"),
    ("/completion", {"prompt": "a"}, "tokens_evaluated"),
    ("/api/chat", CHAT, "prompt_eval_count"),
]


@pytest.fixture(scope="module")
def fronts():
    """For each dialect a stand-in, and a client of the server in front of it."""
    with ExitStack() as stack:
        upstreams = {dialect: stack.enter_context(StandIn(dialect)) for dialect in TEXT_DIALECTS}
        yield {
            dialect: (upstream, stack.enter_context(serve(Gateway(upstream.url, dialect))))
            for dialect, upstream in upstreams.items()
        }


@pytest.fixture(scope="module")
def http():
    with httpx.Client(trust_env=False, timeout=30) as client:
        yield client


@pytest.mark.parametrize(("path", "body", "count"), STREAMS, ids=[path for path, *_ in STREAMS])
def test_every_stream_has_the_text_and_the_count(fronts, http, dialect, path, body, count):
    _, url = fronts[dialect]
    reply = http.post(url + path, json=body | {"stream": True})
    assert reply.status_code == 200
    assert all(word in reply.text for word in TEXT.split())
    assert f'"{count}":{wire.PROMPT_TOKENS}' in reply.text


@only("ollama", "vllm")
def test_real_clients(fronts, dialect):
    upstream, url = fronts[dialect]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="the-clients-own") as client:
        reply = client.chat.completions.create(**CHAT, n=2, stop="ls", seed=5)
        assert [choice.message.content for choice in reply.choices] == ["Rain fal"] * 2
        assert (reply.usage.prompt_tokens, reply.seed) == (wire.PROMPT_TOKENS, 5)
        assert "Authorization" not in upstream.seen[-1].headers

        upstream.replies.append(Reply(lambda events: events[:2]))
        chunks = client.chat.completions.create(**CHAT, stream=True)
        with pytest.raises(openai.APIError, match="cut off"):
            for chunk in chunks:
                assert chunk.choices[0].finish_reason is None

    with ollama.Client(url) as client:
        assert "".join(part.message.content for part in client.chat(**CHAT, stream=True)) == TEXT
        upstream.replies.append(Reply(lambda events: [*events[:2], CUT]))
        with pytest.raises(ollama.ResponseError, match="cut off") as raised:
            client.chat(**CHAT)
        assert raised.value.status_code == 502


def test_a_busy_upstream_is_a_429_with_its_wait(fronts, http):
    upstream, url = fronts["vllm"]
    upstream.replies.append(Reply([json.dumps({"error": "busy"}).encode()], 429, {"Retry-After": "60"}))
    reply = http.post(url + wire.CHAT, json=CHAT | {"stream": True})
    assert (reply.status_code, reply.headers["Retry-After"]) == (429, "60")


def test_a_client_that_hangs_up_ends_the_upstreams_stream(fronts, http):
    upstream, url = fronts["vllm"]
    upstream.replies.append(Reply(lambda events: [*events[:2], HANG]))
    with http.stream("POST", url + wire.CHAT, json=CHAT | {"stream": True}) as reply:
        next(reply.iter_lines())
    assert upstream.dropped.acquire(timeout=30)


def test_a_gateway_to_trimtabs_own_server_changes_nothing(smol):
    knobs = Knobs(temperature=0.9, top_p=0.9, seed=3, max_tokens=8, logprobs=2)
    with serve(smol) as url, Driver(f"{url}/v1", "openai") as gateway:
        pairs = [
            (gateway.send(Request(HELLO, knobs)), smol.chat(HELLO.messages, knobs)),
            (gateway.send(Request("Rain", knobs)), smol.complete("Rain", knobs)),
        ]
    for there, here in pairs:
        assert (there.text, there.finish_reason, there.warnings) == (here.text, here.finish_reason, ())
        assert (there.prompt_tokens, there.output_tokens) == (here.prompt_tokens, here.output_tokens)
        assert [token.logprob for token in there.tokens] == [token.logprob for token in here.tokens]


@only("vllm")
@pytest.mark.parametrize(("path", "body", "count"), STREAMS, ids=[path for path, *_ in STREAMS])
def test_no_route_reports_a_seed_that_was_not_sent(upstream, http, dialect, path, body, count):
    with serve(Gateway(upstream.url, dialect, fresh_seeds=False)) as url:
        text = http.post(url + path, json=body | {"stream": True}).text
    assert "falls" in text
    assert '"seed"' not in text.replace('"seed":null', "")
