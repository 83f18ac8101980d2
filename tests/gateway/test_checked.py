"""A reply that claims to be whole is what was asked for, whatever the upstream says."""

import httpx
import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HELLO, TEXT_DIALECTS, Reply, only
from tests.gateway.test_accepted import CLOSED, UNIQUE
from tests.gateway.test_faults import failure
from tests.gateway.test_tools import WEATHER, with_tools
from tests.serving import serve
from trimtab import RequestError
from trimtab.core.events import Finish
from trimtab.server.gateway import Gateway

every_upstream = only(*TEXT_DIALECTS, "anthropic")


def fault_of(gateway, prompt, **knobs):
    error = failure(gateway, prompt, **knobs)
    assert error.status == 502
    assert not any(isinstance(event, Finish) for _, event in gateway.events)
    return str(error)


@every_upstream
@pytest.mark.parametrize(("text", "words"), [('{"a": [1, 1]}', "uniqueItems at a"), ('{"a": [1', "is not JSON")])
def test_an_answer_that_breaks_its_schema_is_an_error(upstream, gateway, text, words):
    upstream.texts = [text]
    assert words in fault_of(gateway, HELLO, json_schema=CLOSED)
    upstream.length = True
    assert gateway.ask(HELLO, json_schema=CLOSED).finish_reason == "length"
    upstream.texts, upstream.length = ['\n{ "a"  :\n[1,2] }\n'], False
    assert gateway.ask(HELLO, json_schema=CLOSED).finish_reason == "stop"


@only("vllm")
@pytest.mark.parametrize(
    "knobs", [{"regex": "é[0-9]+"}, {"choice": ["é12", "no"]}, {"grammar": 'root ::= "é" [0-9]+'}], ids=str
)
@pytest.mark.parametrize("wrong", ["é", "é12x", ""])
def test_so_is_one_that_breaks_another_constraint(upstream, gateway, knobs, wrong):
    upstream.texts = list(wrong)
    assert f"fails its {next(iter(knobs))}" in fault_of(gateway, HELLO, **knobs)
    upstream.texts = list("é12")
    assert gateway.ask(HELLO, **knobs).warnings == ()


@only("vllm")
def test_a_constraint_that_cannot_be_checked_is_named(gateway, connect):
    grammar = 'start: "a" | <|im_start|>'
    [warning] = gateway.ask(grammar=grammar).warnings
    assert warning.startswith("the reply is not checked")
    with pytest.raises(RequestError, match="strict is on"):
        connect(strict=True).ask(grammar=grammar)


@every_upstream
@pytest.mark.parametrize(
    ("prompt", "call", "words"),
    [
        (with_tools(), ("weather", {"city": "Rome"}), "fails its schema's enum at city"),
        (with_tools(), ("weather", {}), "fails its schema's required"),
        (with_tools(), ("shell", {}), "not among the tools"),
        (with_tools(WEATHER), ("clock", {}), "not among the tools"),
        (with_tools("none"), ("clock", {}), "no tool was offered"),
    ],
)
def test_a_call_that_was_not_asked_for_is_an_error(upstream, gateway, dialect, prompt, call, words):
    upstream.replies.append(Reply(wire.calls(dialect, call)))
    assert words in fault_of(gateway, prompt)


@only("vllm")
def test_the_client_gets_a_502_or_an_error_in_its_stream(upstream, dialect):
    upstream.texts = ["[1, ", "1]"]
    body = {"messages": HELLO.messages, "json_schema": UNIQUE}
    with serve(Gateway(upstream.url, dialect)) as url, httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post(wire.CHAT, json=body).status_code == 502
        stream = client.post(wire.CHAT, json=body | {"stream": True}).text
    assert "uniqueItems" in stream.split("data: ")[-1]
    assert '"finish_reason":"' not in stream
