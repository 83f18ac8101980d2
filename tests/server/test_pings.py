"""A stream that waits is not silent, in a form that its API's clients pass over."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import anthropic
import httpx
import ollama
import openai
import pytest
from huggingface_hub import InferenceClient

from tests.apis.wire import ASK, GENERATING, messages_in
from tests.scripted import scripted_model
from tests.server.test_several_models import fleet  # noqa: F401
from tests.serving import serve, wait_until
from trimtab.server import stream_writer
from trimtab.server.gateway import Gateway


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(stream_writer, "PING_SECONDS", 0.01)
    with scripted_model("Hello there", infill=True, draft="off") as model:
        yield model


@pytest.fixture
def url(model):
    with serve(model) as url:
        yield url


def assert_speaks_while_held(model, url, name):
    path, body, _ = GENERATING[name]
    body = body | {"stream": True}
    with httpx.Client(base_url=url, trust_env=False, timeout=30) as client:
        with model.engine.held():
            reply = client.send(client.build_request("POST", path, json=body), stream=True)
            pieces = reply.iter_text()
            early = next(pieces) + next(pieces)
        rest = "".join(pieces)
    assert reply.status_code == 200
    assert "Hello" not in early
    assert "there" in rest
    return messages_in(early + rest)


@pytest.mark.parametrize("name", GENERATING)
def test_every_route_speaks_before_its_prompt_is_evaluated(model, url, name):
    assert_speaks_while_held(model, url, name)


def test_a_response_is_created_once_and_its_events_are_numbered_in_order(model, url):
    events = assert_speaks_while_held(model, url, "responses")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [index for index, event in enumerate(events) if event["type"] == "response.created"] == [0]


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "ollama", "llamacpp"])
def test_through_a_gateway(model, url, dialect):
    with serve(Gateway(url, dialect)) as front:
        assert_speaks_while_held(model, front, "chat")


def with_chat(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client,
        client.chat.completions.stream(model="scripted", messages=ASK) as stream,
    ):
        return stream.get_final_completion().choices[0].message.content


def with_responses(url):
    with (
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client,
        client.responses.stream(model="scripted", input="Say:") as stream,
    ):
        return stream.get_final_response().output_text


def with_anthropic(url):
    with (
        anthropic.Anthropic(base_url=url, api_key="unused") as client,
        client.messages.stream(model="scripted", messages=ASK, max_tokens=9) as stream,
    ):
        return stream.get_final_text()


def with_ollama(url):
    with ollama.Client(url, trust_env=False) as client:
        return "".join(part.message.content for part in client.chat("scripted", ASK, stream=True))


def with_tgi(url):
    with InferenceClient(url, token="unused") as client:
        return "".join(client.text_generation("Say:", stream=True)).removesuffix("<|im_end|>")


@pytest.mark.parametrize("ask", [with_chat, with_responses, with_anthropic, with_ollama, with_tgi])
def test_clients_pass_over_them(model, url, monkeypatch, ask):
    writes, write = [], stream_writer.StreamWriter.write
    monkeypatch.setattr(stream_writer.StreamWriter, "write", lambda *a, **how: writes.append(1) or write(*a, **how))
    model.engine.delay = 0.03  # So that some come between the tokens too.
    with ThreadPoolExecutor(1) as pool:
        with model.engine.held():
            reply = pool.submit(ask, url)
            wait_until(lambda: len(writes) > 2 or reply.done())
        assert reply.result() == "Hello there"


def opened(server, path, body):
    """A stream's pieces, once two have come before its model has been loaded."""
    request = server.http.build_request("POST", path, json=body | {"model": "a", "stream": True})
    reply = server.http.send(request, stream=True)
    pieces = reply.iter_text()
    early = [next(pieces), next(pieces)]
    assert (reply.status_code, "a" in server.loads) == (200, False)
    return chain(early, pieces)


@pytest.fixture
def loading(fleet, model):  # noqa: F811
    """A server whose models are not loaded yet, and a function that streams from one while that takes long."""
    server = fleet()

    def stream(path, body):
        with server.fetching("a"):
            pieces = opened(server, path, body)
        return "".join(pieces)

    return server, stream


def test_every_route_speaks_while_its_model_loads(loading):
    server, _ = loading
    with server.fetching("a"):
        streams = [opened(server, path, body) for path, body, _ in GENERATING.values()]
    for stream in streams:
        text = "".join(stream)
        assert ("system_fingerprint" in text, '"error":{' in text) == (True, False), text


def test_a_response_that_began_before_its_model_was_loaded_is_one_response(loading):
    server, stream = loading
    events = messages_in(stream("/v1/responses", {"input": "Hi"}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events].count("response.created") == 1
    [id_] = {event["response"]["id"] for event in events if "response" in event}
    assert server.http.get(f"/v1/responses/{id_}").json()["status"] == "completed"


def test_a_refusal_after_a_long_load_is_a_status_unless_only_the_model_could_tell(loading):
    server, stream = loading
    with ThreadPoolExecutor() as pool:
        with server.fetching("b"):
            refused = pool.submit(server.post, "b", stream=True, temperature=-1)
            plain = pool.submit(server.post, "b", prompt="a" * 5000)
            server.wait_for("b", requests=2)
            time.sleep(10 * stream_writer.PING_SECONDS)
        assert [reply.result().status_code for reply in (refused, plain)] == [400, 400]
    [event] = messages_in(stream("/v1/completions", {"prompt": "a" * 5000}))
    assert event["error"]["code"] == "context_length_exceeded"


def test_a_gateway_speaks_before_its_upstream_has_sent_a_status(model, url, monkeypatch):
    plan, may_answer = model.planner.plan, threading.Event()
    with serve(Gateway(url, "openai")) as front, httpx.Client(base_url=front, trust_env=False, timeout=30) as client:
        monkeypatch.setattr(model.planner, "plan", lambda request: may_answer.wait(30) and plan(request))
        with client.stream("POST", "/v1/chat/completions", json={"messages": ASK, "stream": True}) as reply:
            pieces = reply.iter_text()
            assert next(pieces).startswith(": ping")
            may_answer.set()
            assert "there" in "".join(pieces)


def test_a_slow_refusal_is_still_a_status(model, url, monkeypatch):
    plan = model.planner.plan
    monkeypatch.setattr(model.planner, "plan", lambda request: time.sleep(0.1) or plan(request))
    reply = httpx.post(f"{url}/v1/completions", json={"prompt": "a" * 5000, "stream": True}, trust_env=False)
    assert reply.status_code == 400
    assert "--context" in reply.json()["error"]["message"]
