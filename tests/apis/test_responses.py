"""OpenAI's Responses API, through the official client where it can be."""

import openai
import pytest

from tests.apis.wire import ASK, CALL, WEATHER, Wire, values_of
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab import GenerationError
from trimtab.server.limits import Limits

PATH = "/v1/responses"
TOOLS = [{"type": "function", **WEATHER}]


def client_of(wire):
    return openai.OpenAI(base_url=f"{wire.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def client(wire):
    with client_of(wire) as client:
        yield client


def test_a_stream_opens_extends_and_closes_each_item(thinker):
    events = thinker.events(PATH, input="Well?")
    opened = ["output_item.added", "content_part.added"]
    closed = ["content_part.done", "output_item.done"]
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *opened, "reasoning_text.delta", "reasoning_text.delta"),
        *(*opened, *["output_text.delta"] * 3),
        *("reasoning_text.done", *closed, "output_text.done", *closed, "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for reply in (events[-1]["response"], thinker.reply(PATH, input="Well?")):
        assert [(item["type"], item["content"][0]["text"]) for item in reply["output"]] == [
            ("reasoning", "Hm"),
            ("message", "Yes"),
        ]


def test_a_reply_cut_short_is_incomplete(client):
    reply = client.responses.create(model="scripted", input="a", max_output_tokens=1)
    assert (reply.output_text, reply.status, reply.incomplete_details.reason) == (
        "Hello",
        "incomplete",
        "max_output_tokens",
    )


def test_reasoning_that_was_cut_short_is_incomplete(thinker):
    asked = {"input": "Well?", "max_output_tokens": 2}
    for reply in (thinker.reply(PATH, asked), thinker.events(PATH, asked)[-1]["response"]):
        assert (reply["output"][0]["type"], reply["output"][0]["status"]) == ("reasoning", "incomplete")
    assert values_of("status", thinker.reply(PATH, input="Well?", max_output_tokens=5)["output"]) == [
        "completed",
        "incomplete",
    ]


def test_a_tool_call_goes_there_and_back(wire, client):
    wire.engine.reply = lambda text: "Cold" if "Tool result" in text else CALL
    asked = {"model": "scripted", "tools": TOOLS, "instructions": "Be brief."}
    with client.responses.stream(input="Oslo?", tool_choice={"type": "function", "name": "weather"}, **asked) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "-5"}
    reply = client.responses.create(input=[{"role": "user", "content": "Oslo?"}, call, result], **asked)
    assert (reply.output_text, reply.model_extra.get("warnings")) == ("Cold", None)
    prompts = "".join(map(wire.engine.text_in, range(4)))
    assert all(words in prompts for words in ("Be brief.", CALL, "Tool result: -5"))


def test_a_replys_items_go_back_as_one_message(thinker):
    output = thinker.reply(PATH, input="Well?")["output"]
    question = {"role": "user", "content": "Well?"}
    as_items = thinker.reply(PATH, input=[question, *output, question])
    as_chat = thinker.reply(PATH, input=[question, {"role": "assistant", "content": "Yes"}, question])
    assert (as_items["usage"]["input_tokens"], as_items.get("warnings")) == (as_chat["usage"]["input_tokens"], None)


def test_logprobs_come_when_included(client):
    reply = client.responses.create(model="scripted", input="a", include=["message.output_text.logprobs"])
    assert [entry.token for entry in reply.output[0].content[0].logprobs] == ["Hello", " there"]


def test_the_client_raises_on_a_broken_stream(wire, client):
    wire.engine.break_reply(GenerationError("the KV cache is full"))
    with pytest.raises(openai.APIError, match="the KV cache is full"):
        list(client.responses.create(model="scripted", input="a", stream=True))


def test_a_broken_stream_ends_with_a_failed_response(wire):
    wire.engine.break_reply(GenerationError("the KV cache is full"))
    last = openai.types.responses.ResponseFailedEvent.model_validate(wire.events(PATH, input="a")[-1])
    assert (last.response.status, last.response.error.message) == ("failed", "the KV cache is full")


def test_the_count_is_that_of_the_usage_even_past_the_context(client):
    asked = {"model": "scripted", "input": "Oslo?", "instructions": "Be brief.", "tools": TOOLS}
    asked["previous_response_id"] = client.responses.create(model="scripted", input="a").id
    count = client.responses.input_tokens.count(**asked)
    used = client.responses.create(**asked, max_output_tokens=1).usage.input_tokens
    assert (count.object, count.input_tokens) == ("response.input_tokens", used)
    assert client.responses.input_tokens.count(**asked | {"input": "Oslo?" + "x" * 600}).input_tokens == used + 600


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"n": 2}, "n=2"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools[1].name='a b'"),
        ({"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom"}]}]}, "tools[0].tools[0].name"),
        ({"input": []}, "input must hold"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type='input_image'"),
    ],
)
def test_what_is_not_done_is_refused_by_name(wire, fields, named):
    assert named in wire.refusal(PATH, {"input": "a"} | fields)


def test_a_stream_has_the_logprobs_of_tokens_without_text(wire):
    wire.engine.reply, body = (
        ["<|im_start|>", "y", "<|im_start|>"],
        {"input": "Hi", "top_logprobs": 0, "max_output_tokens": 3},
    )
    [whole] = values_of("logprobs", wire.reply("/v1/responses", body)["output"])
    deltas = [event for event in wire.events("/v1/responses", body) if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == whole
    assert len(whole) == 3


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}, *TOOLS]}, "web_search"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
        ({"input": [*ASK, {"type": "web_search_call", "action": {}}]}, "web_search_call"),
    ],
)
def test_an_extra_that_is_not_done_gets_a_warning(wire, fields, named):
    [warning] = wire.reply(PATH, {"input": "a"} | fields)["warnings"]
    assert named in warning


def test_what_agents_send_by_default_gets_none(wire):
    defaults = {"store": True, "truncation": "auto", "include": ["reasoning.encrypted_content"], "client_metadata": {}}
    assert "warnings" not in wire.reply(PATH, defaults, input="a", reasoning={"summary": "auto"})


def test_a_custom_tool_in_a_namespace_is_called_with_text(wire, client):
    call = '{"name": "files__patch", "arguments": {"input": "a\\nb"}}'
    wire.engine.reply = lambda text: "Done" if "Tool result" in text else call
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}]
    asked = {"model": "scripted", "tools": tools}
    choice = {"type": "custom", "name": "patch", "namespace": "files"}
    events = list(client.responses.create(input="Fix it.", stream=True, tool_choice=choice, **asked))
    [made] = events[-1].response.output
    assert (made.type, made.namespace, made.name, made.input) == ("custom_tool_call", "files", "patch", "a\nb")
    assert [event.delta for event in events if event.type.endswith(".delta")] == ["a\nb"]
    result = {"type": "custom_tool_call_output", "call_id": made.call_id, "output": "ok"}
    assert client.responses.create(input=[*ASK, made, result], **asked).output_text == "Done"
    assert any(f"{call}<|im_end|>" in wire.engine.text_in(slot) for slot in range(4))


def test_a_custom_tools_regex_is_enforced_and_its_lark_grammar_is_said_not_to_be(wire):
    def call(syntax, definition):
        tool = {
            "type": "custom",
            "name": "f",
            "format": {"type": "grammar", "syntax": syntax, "definition": definition},
        }
        return wire.reply(PATH, input="a", tools=[tool], tool_choice="required", seed=1, max_output_tokens=60)

    assert call("regex", "yes|no")["output"][0]["input"] in ("yes", "no")
    assert "tools[0].format" in call("lark", 'start: "a"')["warnings"][0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_continued_by_its_id_or_its_items(wire, stream):
    first = {"input": "One", "instructions": "These are not carried on."}
    first = wire.events(PATH, first)[-1]["response"] if stream else wire.reply(PATH, first)
    one, two = ({"role": "user", "content": text} for text in ("One", "Two"))
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    replies = [
        wire.reply(PATH, input=[one, *first["output"], two]),
        wire.reply(PATH, input=[one, *references, two]),
        wire.reply(PATH, input=[one, *({"id": item["id"]} for item in references), two]),
        wire.reply(PATH, input="Two", previous_response_id=first["id"]),
    ]
    assert len({reply["usage"]["input_tokens"] for reply in replies}) == 1
    assert wire.get(f"{PATH}/{first['id']}").json() == first

    assert wire.delete(f"{PATH}/{first['id']}").json()["deleted"]
    assert wire.get(f"{PATH}/{first['id']}").status_code == 404
    assert "Send the whole conversation" in wire.refusal(PATH, input=references)
    third = wire.reply(PATH, input="Three", previous_response_id=replies[-1]["id"])
    assert third["usage"]["input_tokens"] > replies[-1]["usage"]["input_tokens"]


def test_nothing_is_kept_if_the_request_or_the_server_says_so(wire):
    unstored = wire.reply(PATH, input="a", store=False)
    error = wire.send_json(PATH, {"input": "b", "previous_response_id": unstored["id"]}).json()["error"]
    assert (unstored["store"], error["code"]) == (False, "previous_response_not_found")
    with scripted_model() as model, serve(model, stores_responses=False) as url, Wire(url) as forgetful:
        reply = forgetful.reply(PATH, input="a", store=True)
        assert (reply["store"], "--no-store" in reply["warnings"][0]) == (False, True)
        assert "--no-store" in forgetful.refusal(PATH, input="b", previous_response_id=reply["id"])


def test_the_store_is_bounded_and_drops_the_least_recently_used():
    with scripted_model() as model, serve(model, Limits(stored_bytes=8000)) as url, Wire(url) as wire:
        used, unused = (wire.reply(PATH, input="a")["id"] for _ in range(2))
        for _ in range(8):
            wire.reply(PATH, input="a")
            assert wire.get(f"{PATH}/{used}").status_code == 200
        assert "--limit-stored-bytes" in wire.refusal(PATH, input="b", previous_response_id=unused)
        too_large = wire.reply(PATH, input="a", metadata={"a": "a" * 8000})
        assert (too_large["store"], "too large to store" in too_large["warnings"][0]) == (False, True)
        assert wire.get(f"{PATH}/{used}").status_code == 200


def test_functions_may_come_as_a_chat_has_them(wire):
    wire.engine.reply = CALL
    tool = {"type": "function", "function": WEATHER}
    reply = wire.reply(PATH, input="a", tools=[tool], tool_choice={"type": "function", "function": {"name": "weather"}})
    assert (reply["output"][0]["name"], reply.get("warnings")) == ("weather", None)


def test_a_response_is_of_the_clients_own_type(thinker):
    assert openai.types.responses.Response.model_validate(thinker.reply(PATH, input="a", tools=TOOLS))
