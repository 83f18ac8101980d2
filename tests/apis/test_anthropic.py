"""Anthropic's Messages API, through the official client where it can be."""

import anthropic
import pydantic
import pytest

import trimtab
from tests.apis.conftest import wired
from tests.apis.wire import ASK, CALL, TOOLS, WEATHER, values_of
from tests.scripted import THINKING_CHATML
from trimtab import GenerationError
from trimtab.apis.registry import DIALECTS
from trimtab.apis.settings import settings_of

PATH = "/v1/messages"
ASKED = {"model": "scripted", "max_tokens": 100, "messages": ASK}
ITS_TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
CACHED = {"cache_control": {"type": "ephemeral"}}


def client_of(wire):
    return anthropic.Anthropic(base_url=wire.url, api_key="none", max_retries=0)


@pytest.fixture
def client(wire):
    with client_of(wire) as client:
        yield client


@pytest.fixture(params=["plain", "streamed"])
def create(request):
    def create(client, **fields):
        if request.param == "plain":
            return client.messages.create(**ASKED | fields)
        with client.messages.stream(**ASKED | fields) as stream:
            return stream.get_final_message()

    return create


def messages_in(**body):
    return DIALECTS["anthropic"].read(body).request.prompt.messages


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("Hello there", "end_turn", None, 3)),
        ({"max_tokens": 1}, ("Hello", "max_tokens", None, 1)),
        ({"stop_sequences": ["ere"]}, ("Hello th", "stop_sequence", "ere", 2)),
        (
            {"extra_body": {"min_p": 0.1, "banned_phrases": ["z"], "max_new_tokens": 1}},
            ("Hello", "max_tokens", None, 1),
        ),
        ({"messages": [*ASK, {"role": "assistant", "content": "Hello"}]}, (" there", "end_turn", None, 2)),
    ],
)
def test_a_reply_says_why_it_stopped(client, create, fields, expected):
    reply = create(client, **fields)
    [block] = reply.content
    assert (block.text, reply.stop_reason, reply.stop_sequence, reply.usage.output_tokens) == expected


def test_every_event_is_of_the_clients_own_types(thinker):
    body = ASKED | {"thinking": {"type": "adaptive"}}
    assert anthropic.types.Message.model_validate(thinker.reply(PATH, body))
    assert pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(thinker.events(PATH, body))


def test_a_full_context_is_told_from_the_limit(wire, client):
    wire.engine.reply = "a" * 600
    assert client.messages.create(**ASKED | {"max_tokens": 600}).stop_reason == "model_context_window_exceeded"


def test_the_count_is_that_of_the_usage_even_past_the_context(client):
    asked = {"model": "scripted", "messages": ASK, "system": "Be brief.", "tools": ITS_TOOLS}
    for _ in range(2):
        usage = client.messages.create(**asked, max_tokens=1).usage
    assert usage.cache_read_input_tokens > 0
    assert client.messages.count_tokens(**asked).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert client.messages.count_tokens(**asked | {"system": "x" * 600}).input_tokens > 600


def test_a_tool_call_goes_there_and_back(wire, client, create):
    wire.engine.reply = lambda text: "Cold" if "Tool result" in text else CALL
    first = create(client, tools=ITS_TOOLS, tool_choice={"type": "tool", "name": "weather"})
    [call] = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "-5"}]}
    turns = [*ASK, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(client, tools=ITS_TOOLS, messages=turns)
    assert (second.content[0].text, second.model_extra.get("warnings")) == ("Cold", None)


def test_a_call_that_was_cut_short_can_be_sent_back(wire, client, create):
    wire.engine.reply = CALL
    cut = create(client, tools=ITS_TOOLS, tool_choice={"type": "any"}, max_tokens=32)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    assert create(client, messages=[*ASK, {"role": "assistant", "content": cut.content}, *ASK]).content


def test_thinking_comes_in_a_block_of_its_own_if_it_is_asked_for(thinker, create):
    with client_of(thinker) as client:
        thought, answer = create(client, thinking={"type": "adaptive"}).content
        assert (thought.thinking, bool(thought.signature), answer.text) == ("Hm", True, "Yes")
        budgeted = create(
            client, thinking={"type": "enabled", "budget_tokens": 1}, extra_body={"return_knobs": True}, max_tokens=2
        )
        assert (budgeted.content[0].thinking, budgeted.knobs["reasoning_budget_tokens"]) == ("H", 1)


@pytest.mark.parametrize("fields", [{}, {"thinking": {"type": "disabled"}}])
def test_otherwise_the_first_block_is_the_text(fields):
    def reply(text):
        return "Yes" if "</think>" in text else ["<think>", "Hm", "</think>"]

    with wired(reply=reply, chat_template=THINKING_CHATML) as wire:
        assert wire.reply(PATH, ASKED | fields)["content"] == [{"type": "text", "text": "Yes"}]


def test_a_model_that_does_not_reason_answers_all_the_same(wire):
    [warning] = wire.reply(PATH, ASKED, thinking={"type": "enabled", "budget_tokens": 1024})["warnings"]
    assert "does not reason" in warning


def test_a_stream_closes_each_block_before_the_next(thinker):
    response = thinker.send_json(PATH, ASKED | {"stream": True, "thinking": {"type": "adaptive"}})
    names = [line.removeprefix("event: ") for line in response.text.splitlines() if line.startswith("event: ")]
    block = ["content_block_start", *["content_block_delta"] * 3, "content_block_stop"]
    assert names == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_output_config_enforces_a_schema(client, create):
    form = {"type": "json_schema", "schema": {"enum": ["oak"]}}
    assert create(client, output_config={"format": form}).content[0].text.strip() == '"oak"'


def test_what_claude_code_sends_is_served_without_a_warning(wire):
    def body(attribution):
        return ASKED | {
            "max_tokens": 32000,
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cch={attribution};"},
                {"type": "text", "text": "Be brief.", **CACHED},
            ],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi", **CACHED}]},
                {"role": "system", "content": "Now."},
                *ASK,
            ],
            "tools": [{"name": "Bash", "input_schema": {"type": "object"}, "strict": False, "defer_loading": True}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
        }

    events = wire.events(f"{PATH}?beta=true", body(1))
    assert ("".join(values_of("text", events)), values_of("warnings", events)) == ("Hello there", [])
    assert messages_in(**body(1)) == messages_in(**body(2))
    assert wire.head("/").status_code == 200


def test_a_turn_with_results_and_text_becomes_several_messages():
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "no", "is_error": True}
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, call]},
        {"role": "user", "content": [{"type": "text", "text": "Well?"}, result]},
    ]
    made = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    assert messages_in(messages=turns) == [
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [made]},
        {"role": "tool", "content": "Error: no", "name": "f", "tool_call_id": "c"},
        {"role": "user", "content": "Well?"},
    ]


def test_hosted_tools_and_new_fields_get_a_warning(wire):
    searched = {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]}
    tools = [{"type": "web_search_20250305", "name": "web_search"}, {**ITS_TOOLS[0], "next_years": 1}]
    warnings = " ".join(wire.reply(PATH, ASKED, messages=[*ASK, searched, *ASK], tools=tools)["warnings"])
    assert all(name in warnings for name in ("server_tool_use", "web_search_20250305", "tools[].next_years"))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type='image'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"tools": [{"type": "bash_20250124"}, {"name": "a b"}]}, "tools[1].name='a b'"),
        ({"tools": [{"name": "a", "input_schema": 1}]}, "tools[0].input_schema"),
        ({"tools": ITS_TOOLS, "tool_choice": {"type": "tool", "name": "clock"}}, "tool_choice='clock'"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "wibble"}}}}, "output_config.format"),
    ],
)
def test_a_fault_is_named_by_its_place(client, fields, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        client.messages.create(**ASKED | fields)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    assert named in refusal.value.body["error"]["message"]


def test_the_client_raises_on_a_broken_stream(wire, client):
    wire.engine.break_reply(GenerationError("the KV cache is full"))
    with pytest.raises(anthropic.APIStatusError, match="the KV cache is full"):
        list(client.messages.create(**ASKED, stream=True))


def test_the_client_lists_models(client):
    assert [model.display_name for model in client.models.list()] == [client.models.retrieve("scripted").id]


def test_a_chat_is_translated_to_it_and_recognised():
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    chat = {"messages": messages, "tools": TOOLS, "parallel_tool_calls": False, "stop": "a", "max_tokens": 2000}
    route, body, losses, _ = trimtab.translate(chat | {"thinking_token_budget": 1024}, "openai", "anthropic")
    assert (route, losses, settings_of(body).format) == (PATH, (), "anthropic")
    assert body == {
        "system": "Be brief.",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Name a tree."}]}],
        "tools": ITS_TOOLS,
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "temperature": 1,
        "stop_sequences": ["a"],
        "max_tokens": 2000,
    }
