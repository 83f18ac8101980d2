"""Anthropic's API on either side of a gateway."""

import json

import pytest

from tests.apis.test_anthropic import ASKED, ITS_TOOLS, PATH, client_of
from tests.apis.wire import ASK, CALL, TOOLS, Wire, values_of
from tests.gateway import wire
from tests.gateway.stand_in import HELLO, Driver, Reply, StandIn, only
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve
from trimtab import RequestError
from trimtab.core.request import Chat
from trimtab.errors import UpstreamError
from trimtab.server.gateway import Gateway
from trimtab.server.gateway.address import KEY_VARIABLE
from trimtab.text.tools import Toolset

AS_CLAUDE_CODE = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def _chain():
    """A gateway in front of Trimtab's own Messages route."""
    with (
        scripted_model(chat_template=THINKING_CHATML, context=512) as model,
        serve(model) as url,
        serve(Gateway(url, "anthropic")) as front,
        Wire(front) as client,
    ):
        client.engine = model.engine
        yield client


@pytest.fixture
def chain(_chain):
    _chain.engine.reply = "Hello there"
    return _chain


def test_text_and_counts_come_through(chain):
    for stop, text in (([], "Hello there"), (["ere"], "Hello th")):
        reply = chain.reply(CHAT, messages=ASK, max_tokens=9, stop=stop)
        assert (values_of("content", reply), reply["usage"]["prompt_tokens"]) == ([text], 31)
        assert not {"warnings", "seed"} & reply.keys()
    assert chain.reply(PATH, messages=ASK, max_tokens=9, stop_sequences=["x", "ere"])["stop_sequence"] == "ere"


def test_reasoning_and_calls_come_through(chain):
    chain.engine.reply = ["<think>", "Hm", "</think>", "Yes"]
    thought = chain.reply(CHAT, messages=ASK, max_tokens=9, chat_template_kwargs={"enable_thinking": True})
    assert (values_of("reasoning_content", thought), values_of("content", thought)) == (["Hm"], ["Yes"])
    chain.engine.reply = CALL
    [call] = values_of("function", chain.reply(CHAT, messages=ASK, max_tokens=99, tools=TOOLS, tool_choice="required"))
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})


def test_a_long_prompt_is_refused_in_the_clients_words(chain):
    message = chain.refusal(CHAT, messages=[{"role": "user", "content": "x" * 600}], max_tokens=1)
    assert message.startswith("This model's maximum context length is")


@only("anthropic")
def test_its_headers_its_bare_calls_and_its_errors(monkeypatch, dialect):
    monkeypatch.setenv(KEY_VARIABLE, "a-key-for-the-tests")
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 2, "cache_creation_input_tokens": 5}}},
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "t", "name": "now"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": ""}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 4}},
        {"type": "message_stop"},
    ]
    failure = {"type": "error", "error": {"type": "api_error", "message": "it broke"}}
    with StandIn(dialect) as upstream, Driver(upstream.url, dialect) as gateway:
        upstream.replies += [Reply(list(map(wire.event, each))) for each in (events, [events[0], failure])]
        result = gateway.ask(Chat(HELLO.messages, Toolset.checked([{"function": {"name": "now"}}])))
        assert (result.tool_calls[0].arguments, result.prompt_tokens, result.output_tokens) == ("{}", 7, 4)
        headers = upstream.seen[0].headers
        assert (headers["X-Api-Key"], headers["Anthropic-Version"]) == ("a-key-for-the-tests", "2023-06-01")
        with pytest.raises(UpstreamError, match="it broke"):
            gateway.ask(HELLO)
        with pytest.raises(RequestError, match="takes no seed"):
            gateway.ask(HELLO, seed=1)
        with pytest.raises(RequestError, match="takes no raw text"):
            gateway.ask("Rain")


def test_its_client_is_served_in_front_of_any_upstream(upstream, dialect):
    with serve(Gateway(upstream.url, dialect)) as url, Wire(url) as front, client_of(front) as client:
        with client.messages.stream(**ASKED, **AS_CLAUDE_CODE, tools=ITS_TOOLS) as stream:
            reply = stream.get_final_message()
        assert "think" not in upstream.body  # The stand-in for Ollama has a model that does not reason.
        assert reply.content[0].text == "Rain falls 🌧"
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == wire.PROMPT_TOKENS
        assert front.reply(f"{PATH}/count_tokens", messages=ASK)["input_tokens"] == wire.PROMPT_TOKENS


def test_a_late_system_message_needs_no_warning(chain):
    reply = chain.reply(CHAT, messages=[*ASK, {"role": "system", "content": "Be brief."}], max_tokens=9)
    assert (values_of("content", reply), reply.get("warnings")) == (["Hello there"], None)
