import jsonschema
import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HELLO, Reply, only
from trimtab import KnobError
from trimtab.core.request import Chat
from trimtab.errors import UpstreamError
from trimtab.text.tools import Toolset

_PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["Paris", "Oslo"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": _PLACE}},
    {"type": "function", "function": {"name": "clock"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}


def with_tools(choice=None, parallel=None):
    return Chat(HELLO.messages, Toolset.checked(TOOLS, choice, parallel))


def calls_of(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def two_calls(dialect):
    if dialect == "ollama":
        calls = [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}, {"function": {"name": "clock"}}]
        return Reply(lambda events: [wire.line({"message": {"tool_calls": calls}}), events[-1]])
    pieces = [
        {"index": 0, "id": "a", "function": {"name": "weather", "arguments": '{"city"'}},
        {"index": 0, "id": "a", "function": {"name": None, "arguments": ':"Oslo"}'}},
        {"index": 1, "id": "b", "function": {"name": "clock", "arguments": "{}"}},
    ]
    ending = [] if dialect == "tgi" else [wire.delta("tool_calls")]
    return Reply(lambda events: [*(wire.delta(tool_calls=[piece]) for piece in pieces), *ending, *events[-2:]])


@pytest.mark.parametrize("parallel", [True, False])
def test_calls_pass_through(upstream, gateway, dialect, parallel):
    upstream.replies.append(two_calls(dialect))
    result = gateway.ask(with_tools(parallel=parallel))
    assert [tool["function"]["name"] for tool in upstream.body["tools"]] == ["weather", "clock"]
    assert calls_of(result) == [("weather", '{"city":"Oslo"}'), ("clock", "{}")][: 1 + parallel]
    assert (result.finish_reason, result.warnings) == ("tool_calls", ())
    assert len({call.id for call in result.tool_calls} - {""}) == 1 + parallel


@only("llamacpp")
def test_llamacpp_is_shown_only_the_tool_that_is_named(upstream, gateway, dialect):
    upstream.replies.append(two_calls(dialect))
    assert calls_of(gateway.ask(with_tools(WEATHER))) == [("weather", '{"city":"Oslo"}')]
    assert (upstream.body["tools"], upstream.body["tool_choice"]) == (TOOLS[:1], "required")


@only("vllm")
def test_a_required_call_that_was_not_made_is_an_error(gateway):
    with pytest.raises(UpstreamError, match="no tool call"):
        gateway.ask(with_tools("required"))


@only("llamacpp", "ollama")
def test_tools_are_supplied_for_a_model_that_has_none(upstream, connect):
    upstream.pages["/props"] = {"chat_template_caps": {"supports_tools": False}}
    upstream.pages["/api/show"] = {"capabilities": ["completion"]}
    gateway = connect()
    assert gateway.ask(with_tools()).text == "Rain falls 🌧"
    assert "tools" not in upstream.body
    assert '"name": "weather"' in upstream.body["messages"][0]["content"]

    upstream.texts = ['{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Oslo"}}']
    result = gateway.ask(with_tools())
    assert (calls_of(result), result.text, result.finish_reason) == (
        [("weather", '{"city": "Oslo"}')],
        "",
        "tool_calls",
    )
    upstream.texts, upstream.length = upstream.texts[:2], True
    assert gateway.ask(with_tools()).finish_reason == "length"
    with pytest.raises(KnobError, match="cannot be combined with tools"):
        gateway.ask(with_tools(), json_schema={"type": "object"})


@only("ollama")
def test_a_call_is_forced_with_a_schema_where_the_upstream_cannot_force_one(upstream, gateway):
    upstream.texts = ['{"name": "clock", "arguments": {}}']
    assert calls_of(gateway.ask(with_tools("required"))) == [("clock", "{}")]
    accepts = jsonschema.Draft202012Validator(upstream.body["format"]).is_valid
    assert accepts({"name": "weather", "arguments": {"city": "Oslo"}})
    assert accepts({"name": "clock", "arguments": {}})
    assert not accepts({"name": "weather", "arguments": {"city": "Rome"}})
    assert not accepts({"name": "clock", "arguments": {"city": "Oslo"}})
