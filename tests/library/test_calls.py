import json

import pytest

from trimtab import KnobError, Knobs, RequestError

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def test_a_keyword_is_a_knob_and_wins_over_knobs(model):
    model.engine.reply = None
    knobs = Knobs(seed=1, max_tokens=9, top_k=5)
    for call, arguments in ((model.complete, ["a"]), (model.chat, [HI]), (model.infill, ["a", "b"])):
        expected = call(*arguments, Knobs(seed=2, max_tokens=4, top_k=5))
        given = call(*arguments, knobs, seed=2, max_output_tokens=4)
        assert (given.text, given.start.knobs) == (expected.text, expected.start.knobs)


def test_a_misspelt_keyword_is_named(model):
    with pytest.raises(KnobError, match=r"temprature.*temperature"):
        model.chat("Hi", temprature=0)


def test_a_string_is_a_message_from_the_user(model):
    model.chat("Hi")
    assert model.engine.text_in().startswith("<|im_start|>user\nHi<|im_end|>")


def test_a_list_gives_what_its_prompts_give_alone(smol):
    knobs = Knobs(seed=3, max_tokens=4)
    for call, prompts in ((smol.complete, ["Rain", [504, 2644]]), (smol.chat, ["Name a tree.", HI])):
        assert [result.text for result in call(prompts, knobs)] == [call(prompt, knobs).text for prompt in prompts]


def test_a_list_is_generated_together(model):
    model.engine.reply = None
    model.engine.delay = 0.005
    model.complete(["a", "b", "c"], max_tokens=60)
    assert any(len(call.slots) == 3 for call in model.engine.calls)


def test_a_bad_prompt_in_a_list_is_named_and_cancels_the_others(model):
    model.engine.reply = None
    with model.engine.held(), pytest.raises(RequestError) as caught:
        model.complete(["a", "b" * 5000], max_tokens=500)
    assert "index 1" in caught.value.__notes__[0]
    model.complete("c", max_tokens=1)
    assert model.engine.evaluated("decode") < 10


def test_a_reply_goes_back_into_the_messages_as_it_is(smol):
    ask = [{"role": "user", "content": "Is it raining in Oslo?"}]
    reply = smol.chat(ask, tools=TOOLS, tool_choice="required", seed=1)
    [call] = reply.tool_calls
    function = {"name": "weather", "arguments": call.arguments}
    assert reply.message["tool_calls"] == [{"id": call.id, "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    turns = (reply, reply.choices[0], json.loads(json.dumps(reply.message)))
    answers = [smol.chat([*ask, turn, result], tools=TOOLS, seed=1, max_tokens=3) for turn in turns]
    assert len({(answer.prompt_tokens, answer.text) for answer in answers}) == 1
    assert answers[0].prompt_tokens > reply.prompt_tokens + reply.output_tokens // 2


def test_to_dict_is_json_and_its_knobs_repeat_the_reply(smol):
    result = smol.chat("Name a tree.", max_tokens=4, n=2, logprobs=1, trace=1)
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [choice["text"] for choice in data["choices"]] == [choice.text for choice in result.choices]
    token = data["choices"][0]["tokens"][0]
    assert (token["id"], token["logprob"], len(token["top"])) == (result.tokens[0].id, result.tokens[0].logprob, 1)
    assert smol.chat("Name a tree.", **data["knobs"]).text == result.text
