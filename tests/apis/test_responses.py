"""OpenAI's Responses API, through the official client where it can be."""

import openai
import pytest

from tests.apis.wire import CALL, WEATHER, values_of
from trimtab import GenerationError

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
    wire.engine.fault = lambda call: call.kind == "decode" and GenerationError("the KV cache is full")
    with pytest.raises(openai.APIError, match="the KV cache is full"):
        list(client.responses.create(model="scripted", input="a", stream=True))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"store": True}, "store"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"n": 2}, "n=2"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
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
