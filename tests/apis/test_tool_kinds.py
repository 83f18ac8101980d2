"""Tools that are no plain functions, or that come within the conversation; and what hosted tools leave in it."""

import json

import openai
import pydantic
import pytest

from tests.apis.conftest import wired
from tests.apis.test_responses import client_of
from tests.apis.wire import ASK, WEATHER, values_of
from tests.text.families import FAMILIES
from trimtab.apis.registry import DIALECTS

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FUNCTION = {"type": "function", **WEATHER}
SEARCH = {"type": "tool_search", "execution": "client"}
SEARCHED = [
    {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "rain"}},
    {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [FUNCTION]},
]


@pytest.fixture(scope="module")
def agent():
    """A strict server with room for tools. `prompts` are what its model has been shown."""
    with wired(context=4096, strict=True, draft="off", chat_template=FAMILIES["hermes"].template) as wire:
        wire.prompts = []

        def script(*calls):
            written = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
            reply = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
            wire.engine.reply = lambda shown: wire.prompts.append(shown) or reply or "Done"

        wire.script = script
        yield wire


def chat_of(dialect, **body):
    return DIALECTS[dialect].read(body).request.prompt


def turns_of(dialect, **body):
    return [
        (message["role"], message["content"], *(call["function"] for call in message.get("tool_calls", ())))
        for message in chat_of(dialect, **body).messages
    ]


@pytest.mark.parametrize("item", [[{"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}], SEARCHED])
def test_a_tool_that_an_item_brings_can_be_called_then_and_later(real, item):
    asked = {"tool_choice": {"type": "function", "name": "weather"}, "tools": [SEARCH], "temperature": 0}
    first = real.reply(RESPONSES, asked, input=[*ASK, *item])
    result = {"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "-5"}
    second = real.reply(RESPONSES, asked, input=[result], previous_response_id=first["id"])
    for reply in (first, second):
        [call] = reply["output"]
        assert (call["name"], json.loads(call["arguments"]), reply.get("warnings")) == (
            "weather",
            {"city": "Oslo"},
            None,
        )


BUILT_IN = [
    (SEARCH, {"query": "rain"}, {"execution": "client", "arguments": {"query": "rain"}}, {"tools": [FUNCTION]}),
    (
        {"type": "shell", "environment": {"type": "local"}},
        {"commands": ["ls"]},
        {"action": {"commands": ["ls"]}},
        {"output": [{"stdout": "Oslo", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]},
    ),
    (
        {"type": "local_shell"},
        {"command": ["ls"]},
        {"action": {"type": "exec", "env": {}, "command": ["ls"]}},
        {"output": "Oslo"},
    ),
    (
        {"type": "apply_patch"},
        patch := {"type": "create_file", "path": "a", "diff": "+b"},
        {"operation": patch},
        {"status": "failed", "output": "Oslo"},
    ),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tool", "arguments", "fields", "outcome"), BUILT_IN, ids=lambda value: value.get("type", ""))
def test_a_call_to_a_built_in_tool_comes_as_its_own_item_and_goes_back(agent, stream, tool, arguments, fields, outcome):
    kind = tool["type"]
    agent.script((kind, arguments))
    asked = {"model": "scripted", "tools": [tool], "input": "Go.", "tool_choice": {"type": kind}}
    if stream:
        events = agent.events(RESPONSES, asked)
        assert pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events[2:-1])
        assert [event["type"] for event in events[2:-1]] == ["response.output_item.added", "response.output_item.done"]
    reply = events[-1]["response"] if stream else agent.reply(RESPONSES, asked)
    [call] = reply["output"]
    assert call == {
        "type": f"{kind}_call",
        "status": "completed",
        "id": call["id"],
        "call_id": call["call_id"],
        **fields,
    }

    agent.script()
    result = {"type": "tool_search_output" if kind == "tool_search" else f"{kind}_call_output", **outcome}
    agent.reply(
        RESPONSES, tools=[tool], previous_response_id=reply["id"], input=[result | {"call_id": call["call_id"]}]
    )
    made, answer = agent.prompts[-1].split("</tool_call>")
    assert json.dumps(arguments)[1:-1] in made.rpartition("assistant\n")[2]
    assert "Oslo" in answer


def test_calls_keep_their_order_in_a_stream_though_one_comes_whole(agent):
    weather = ("weather", {"city": "Oslo"})
    agent.script(weather, ("shell", {"commands": ["ls"]}), weather)
    with client_of(agent) as client:
        asked = {"model": "scripted", "input": "Go.", "tools": [FUNCTION, {"type": "shell"}], "tool_choice": "required"}
        with client.responses.stream(**asked) as stream:
            output = stream.get_final_response().output
    assert [item.type for item in output] == ["function_call", "shell_call", "function_call"]
    assert output[0].arguments == output[2].arguments == '{"city": "Oslo"}'


def test_half_a_command_is_never_returned(agent):
    agent.script(("shell", {"commands": ["rm -r /tmp/a/long/way/down"]}))
    asked = {"input": "Go.", "tools": [{"type": "shell"}], "tool_choice": "required", "max_output_tokens": 62}
    for reply in (agent.reply(RESPONSES, asked), agent.events(RESPONSES, asked)[-1]["response"]):
        assert (reply["status"], [item["type"] for item in reply["output"]]) == ("incomplete", ["message"])
        assert "incomplete" in reply["warnings"][0]


def test_a_tool_that_a_search_finds_leaves_the_start_of_the_prompt_as_it_was(agent):
    search = {"name": "search", "input_schema": {"type": "object"}}
    deferred = {"name": "weather", "input_schema": WEATHER["parameters"], "defer_loading": True}
    placeholder = {"name": "DeferredToolPlaceholder", "defer_loading": True}
    found = {"type": "tool_result", "tool_use_id": "s", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    turns = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "s", "name": "search", "input": {}}]},
        {"role": "user", "content": [found]},
    ]
    for path, before, after in (
        (
            MESSAGES,
            {"messages": ASK, "tools": [search, placeholder]},
            {"messages": ASK + turns, "tools": [deferred, search]},
        ),
        (RESPONSES, {"input": ASK, "tools": [SEARCH]}, {"input": ASK + SEARCHED, "tools": [SEARCH]}),
    ):
        agent.script()
        agent.reply(path, before)
        start = agent.prompts[-1].removesuffix("Done")
        agent.script(("weather", {"city": "Oslo"}))
        assert "weather" in values_of("name", agent.reply(path, after))
        assert "Oslo" not in start
        assert agent.prompts[-1].startswith(start)
        assert json.dumps(WEATHER) in agent.prompts[-1]


def test_a_tool_that_is_found_again_is_defined_again_only_if_it_has_changed():
    changed = {**SEARCHED[1], "tools": [FUNCTION | {"description": "New."}]}
    first, again, anew = (text for _, text in turns_of("openai", input=[SEARCHED[1], SEARCHED[1], changed]))
    assert (json.dumps(WEATHER) in first, again, "New." in anew) == (True, "weather", True)


def test_a_namespaces_description_is_not_repeated_past_the_limit(wire):
    namespace = {"type": "namespace", "name": "a", "description": "b" * 10**4, "tools": [FUNCTION] * 100}
    assert wire.refusal(RESPONSES, input="a", tools=[namespace]).startswith("tools[0] comes to 1000100 characters")


def test_a_deferred_tool_that_nothing_has_found_is_listed():
    tools = [{"name": "a"}, {"name": "b", "defer_loading": True}]
    assert list(chat_of("anthropic", messages=ASK, tools=tools).tools.listed.functions) == ["a", "b"]


def test_a_conversation_changes_its_tools_and_its_effort():
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", **tool}}

    changes = [change("removal", name="a"), change("removal", name="b"), change("addition", name="b")]
    turn = {"role": "system", "content": [*changes, change("addition", definition={"name": "c"})]}
    turn["output_config"] = {"effort": "low"}
    anthropic = chat_of("anthropic", messages=[*ASK, turn], tools=[{"name": "a"}, {"name": "b"}])

    a, b, c = ({"type": "function", "name": name} for name in "abc")
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    update["tools"] = {"replace": [{"reference": b}, {"definition": c}]}
    responses = chat_of("openai", input=[*ASK, update], tools=[a, b], reasoning={"effort": "high", "context": "auto"})
    for chat in (anthropic, responses):
        assert (list(chat.tools.functions), chat.variables, chat.messages) == (
            ["b", "c"],
            {"reasoning_effort": "low"},
            ASK,
        )


def test_what_one_of_codexs_agents_writes_to_another_is_shown():
    parts = [{"type": "input_text", "text": "Sender: a"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    item = {"type": "agent_message", "author": "a", "recipient": "b", "content": parts}
    assert turns_of("openai", input=[item]) == [("user", "Sender: a\nCount.")]


def test_a_system_message_is_cleared_only_as_it_asks():
    note = {"role": "system", "content": "Now.", "clear_at": "next_user_message"}
    assert turns_of("anthropic", messages=[*ASK, note])[-1] == ("system", "Now.")
    assert chat_of("anthropic", messages=[*ASK, note, *ASK]).messages == ASK * 2


def test_only_the_billing_line_of_a_system_prompt_is_dropped():
    system = "x-anthropic-billing-header: cc_version=2.1.3; cch=0a;\nBe brief."
    assert turns_of("anthropic", system=system, messages=ASK)[0] == ("system", "Be brief.")


@pytest.mark.parametrize(
    ("kind", "name", "arguments"),
    [
        ("bash_20250124", "bash", {"command": "ls"}),
        ("text_editor_20250124", "str_replace_editor", {"command": "undo_edit", "path": "a"}),
        ("text_editor_20250728", "str_replace_based_edit_tool", {"command": "view", "path": "a", "view_range": [1, 2]}),
        ("memory_20250818", "memory", {"command": "rename", "old_path": "a", "new_path": "b"}),
    ],
)
def test_a_tool_that_anthropic_defines_can_be_called(agent, kind, name, arguments):
    agent.script((name, arguments))
    reply = agent.reply(MESSAGES, messages=ASK, tools=[{"type": kind, "name": name}], tool_choice={"type": "any"})
    assert [(block["name"], block["input"]) for block in reply["content"]] == [(name, arguments)]


def test_a_hosted_tools_use_and_result_stand_in_their_order():
    page = {"type": "document", "source": {"type": "text", "data": "Oaks"}}
    blocks = [
        {"type": "text", "text": "Looking."},
        {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {"url": "u"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"url": "u", "content": page}},
        {"type": "text", "text": "Oak."},
    ]
    assert turns_of("anthropic", messages=[{"role": "assistant", "content": blocks}]) == [
        ("assistant", "Looking.", {"name": "web_fetch", "arguments": {"url": "u"}}),
        ("tool", json.dumps({"url": "u", "content": "<document>\nOaks\n</document>"})),
        ("assistant", "Oak."),
    ]
    items = [
        {"type": "reasoning", "summary": []},
        {"type": "mcp_call", "id": "m", "server_label": "wood", "name": "find", "arguments": "{}", "output": "Oaks"},
        {"type": "file_search_call", "id": "f", "queries": ["elm"], "status": "failed"},
        {"role": "assistant", "content": "Oak."},
    ]
    assert turns_of("openai", input=items) == [
        ("assistant", "", {"name": "wood__find", "arguments": {}}),
        ("tool", "Oaks"),
        ("assistant", "", {"name": "file_search", "arguments": {"queries": ["elm"]}}),
        ("tool", '{"status": "failed"}'),
        ("assistant", "Oak."),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_custom_tool_is_called_with_text(agent, stream):
    agent.script(("patch", {"input": "a\nb"}), ("weather", {"city": "Oslo"}))
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"type": "function", "function": WEATHER}]
    asked = {"messages": ASK, "tools": tools, "tool_choice": "required"}
    replies = agent.events(CHAT, asked) if stream else [agent.reply(CHAT, asked)]
    pieces = [piece for calls in values_of("tool_calls", replies) for piece in calls]
    assert [piece["type"] for piece in pieces if "type" in piece] == ["custom", "function"]
    assert ("".join(values_of("input", pieces)), "".join(values_of("arguments", pieces))) == (
        "a\nb",
        '{"city": "Oslo"}',
    )
    if not stream:
        message = openai.types.chat.ChatCompletion.model_validate(replies[0]).choices[0].message
        assert turns_of("openai", messages=[message])[0][2] == {"name": "patch", "arguments": {"input": "a\nb"}}


def test_functions_are_answered_with_a_function_call(agent):
    agent.script(("weather", {"city": "Oslo"}))
    asked = {"model": "scripted", "messages": ASK, "functions": [WEATHER], "function_call": {"name": "weather"}}
    with client_of(agent) as client:
        [choice] = client.chat.completions.create(**asked).choices
        with client.chat.completions.stream(**asked) as stream:
            [streamed] = stream.get_final_completion().choices
    for each in (choice, streamed):
        made = each.message.function_call
        assert (each.finish_reason, made.name, made.arguments) == ("function_call", "weather", '{"city": "Oslo"}')
        assert not each.message.tool_calls
    assert turns_of("openai", messages=[choice.message, {"role": "function", "name": "weather", "content": "-5"}]) == [
        ("assistant", "", {"name": "weather", "arguments": {"city": "Oslo"}}),
        ("tool", "-5"),
    ]


def test_allowed_tools_may_name_a_namespace_but_no_tool_that_is_not_there(wire):
    tools = [{"type": "namespace", "name": "sky", "tools": [FUNCTION]}, {"type": "shell"}, {"type": "apply_patch"}]
    choice = {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "sky"}, {"type": "shell"}]}
    assert list(chat_of("openai", input="a", tools=tools, tool_choice=choice).tools.functions) == [
        "sky__weather",
        "shell",
    ]
    choice["tools"] = [{"type": "function", "name": "wether"}]
    assert wire.refusal(RESPONSES, input="a", tools=tools, tool_choice=choice).startswith("tool_choice='wether'")
