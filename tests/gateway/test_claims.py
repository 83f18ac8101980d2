"""What a gateway says of counts, of its fingerprint and of being ready is true."""

from contextlib import contextmanager

import httpx
import pytest

from tests.apis.wire import Wire
from tests.gateway import wire
from tests.gateway.stand_in import HELLO, Reply, only
from tests.scripted import CHATML, scripted_model
from tests.serving import serve
from trimtab.server.gateway import Gateway
from trimtab.text.infill.registry import get_template

CHAT = {"messages": HELLO.messages}


@contextmanager
def front_of(upstream):
    with serve(Gateway(upstream.url, upstream.dialect)) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


@only("ollama", "anthropic")
@pytest.mark.parametrize("path", [wire.CHAT, wire.MESSAGES, "/api/chat"])
def test_a_count_of_chunks_is_named_in_a_stream_too(upstream, path):
    body = CHAT | {"model": wire.MODEL, "stream": True}
    stop = {"options": {"stop": [" "]}} if path == "/api/chat" else {"stop": " "}
    with front_of(upstream) as client:
        whole, stopped = (client.post(path, json=body | more).text for more in ({}, stop))
    assert "Rain" in whole
    assert ("usage counts its chunks" in whole, "usage counts its chunks" in stopped) == (False, True)


@only("openai")
def test_what_the_upstream_has_not_counted_is_left_out(upstream):
    thought = wire.delta(reasoning_content="Several tokens.")
    upstream.replies += [Reply(lambda events: [thought, *events]), Reply(lambda events: [*events[:-2], wire.DONE])]
    with front_of(upstream) as client:
        counted, uncounted = (client.post(wire.CHAT, json=CHAT).json() for _ in range(2))
    assert (counted["usage"]["prompt_tokens"], counted["usage"]["completion_tokens"]) == (wire.PROMPT_TOKENS, 4)
    assert "cached_tokens" not in counted["usage"]["prompt_tokens_details"]
    assert "reasoning_tokens" not in counted["usage"]["completion_tokens_details"]
    assert uncounted["usage"] is None


@only("vllm")
def test_reasoning_is_counted_by_the_running_totals(upstream, gateway):
    def chunk(total, **delta):
        return wire.event({"choices": [{"delta": delta}], "usage": wire.usage(total)})

    events = [chunk(3, reasoning="a b c"), chunk(5, reasoning="d e"), chunk(6, content="f"), wire.delta("stop")]
    upstream.replies.append(Reply([*events, wire.DONE]))
    result = gateway.ask(HELLO)
    assert (result.choices[0].finish.reasoning_tokens, result.start.uncounted) == (5, {"cached"})


@only("openai")
def test_count_tokens_fails_where_there_is_no_count(upstream):
    upstream.replies.append(Reply(lambda events: [*events[:-2], wire.DONE]))
    with front_of(upstream) as client:
        assert client.post(f"{wire.MESSAGES}/count_tokens", json=CHAT).status_code == 502


@only("openai")
def test_the_fingerprint_changes_with_the_upstreams(upstream):
    for name in "aab":
        first = wire.event({"choices": [], "system_fingerprint": name})
        upstream.replies.append(Reply(lambda events, first=first: [first, *events]))
    with front_of(upstream) as client:
        first, same, other = (client.post(wire.CHAT, json=CHAT).json()["system_fingerprint"] for _ in range(3))
    assert first == same != other


@pytest.mark.parametrize(
    ("dialect", "path", "change"),
    [
        ("llamacpp", "/props", {"model_path": "other.gguf"}),
        ("llamacpp", "/props", {"chat_template": "other"}),
        ("ollama", "/api/tags", {"models": [{"name": wire.MODEL, "digest": "other"}]}),
        ("tgi", "/info", {"model_sha": "other"}),
    ],
)
def test_other_weights_under_one_name_are_noticed(upstream, gateway, path, change):
    before = gateway.gateway.served.fingerprint
    assert gateway.run(gateway.gateway.ready())
    assert gateway.gateway.served.fingerprint == before
    upstream.pages[path] |= change
    assert gateway.run(gateway.gateway.ready())
    assert gateway.gateway.served.fingerprint != before


@only("vllm")
def test_the_gateways_own_infill_template_is_in_its_fingerprint(gateway, connect):
    other = connect(infill_template=get_template("qwen_coder"))
    assert other.gateway.served.fingerprint != gateway.gateway.served.fingerprint


@only("vllm", "ollama")
def test_an_upstream_that_has_lost_the_model_is_not_ready(upstream, connect):
    gateway = connect(model=wire.MODEL)
    upstream.pages |= {"/v1/models": {"data": [{"id": "other"}]}, "/api/tags": {"models": [{"name": "other"}]}}
    assert not gateway.run(gateway.gateway.ready())


@only("vllm", "openai")
def test_nor_is_a_server_that_has_none_of_the_routes(upstream, connect):
    upstream.pages = {wire.CHAT: Reply(status=404), wire.COMPLETIONS: Reply(status=404)}
    gateway = connect(model="mine")
    assert not gateway.run(gateway.gateway.ready())


def test_trimtab_as_the_upstream_reports_its_templates_date_and_takes_a_pinned_one():
    template = "{{ strftime_now('%d %B %Y') }}" + CHATML
    with (
        scripted_model("Hi", chat_template=template) as model,
        serve(model) as behind,
        serve(Gateway(behind, "openai")) as url,
        Wire(url) as client,
    ):
        assert client.reply(wire.CHAT, **CHAT)["template_date"] > "2025"
        may, june = (client.reply(wire.CHAT, **CHAT, template_date=f"2025-{month}-01") for month in ("05", "06"))
    assert may["template_date"] == "2025-05-01"
    assert june["usage"]["prompt_tokens"] == may["usage"]["prompt_tokens"] + len("June") - len("May")
