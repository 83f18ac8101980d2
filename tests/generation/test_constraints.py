"""Constraints, forced tokens and tool calls, on a model that knows nothing of them."""

import json
import re
from contextlib import nullcontext

import jsonschema
import pytest
from pydantic import BaseModel

from tests.generation.conftest import HI
from tests.scripted import CHATML, CONTROLS, small_tokenizer
from trimtab import Knobs, RequestError, TrimtabWarning

FORM = r"name: [a-z]{2}, age: [0-9]\."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
KNOWS_TOOLS = "{{ tools | tojson }}" + CHATML
CALL_CONTROLS = small_tokenizer(controls=(*CONTROLS, "<tool_call>", "</tool_call>", "[TOOL_CALLS]"))


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def test_forced_tokens_take_one_step(scripted):
    model = scripted(None, draft="off")
    result = model.complete(">>", Knobs(regex=FORM, seed=1))
    assert re.fullmatch(FORM, result.text)
    assert (result.output_tokens, result.choices[0].finish.cause) == (17, "constraint")
    assert [len(call.tokens) for call in model.engine.calls if call.tokens] == [2, 6, 1, 8]


@pytest.mark.parametrize("limit", range(1, 18))
@pytest.mark.parametrize("more", [{}, {"logprobs": 2}, {"trace": 2}])
def test_limits_cut_a_forced_run_and_reports_change_no_text(scripted, limit, more):
    model, knobs = scripted(None, chunk=4), Knobs(regex=FORM, seed=1)
    whole, cut = model.complete(">", knobs), model.complete(">", knobs.replace(max_tokens=limit, **more))
    assert (cut.text, cut.output_tokens, len(cut.tokens)) == (whole.text[:limit], limit, limit)
    assert cut.finish_reason == ("stop" if limit == 17 else "length")


def test_forced_tokens_are_scored_by_the_logits_before_each(scripted):
    model, knobs = scripted("abcdef"), Knobs(choice=["abcXab"], logprobs=1)
    tokens = model.complete(">", knobs).tokens
    assert "".join(token.top[0].text for token in tokens) == "abcdab"
    assert [token.text for token in tokens if token.logprob < -1] == ["X"]
    assert {token.logprob for token in model.complete(">", knobs.replace(logprobs_mode="processed")).tokens} == {0}


def test_a_forced_run_stops_at_the_end_of_the_context(scripted):
    result = scripted(None, context=12).complete(">", Knobs(choice=["x" * 20], logprobs=0))
    assert (result.text, result.finish_reason) == ("x" * 11, "length")


@pytest.mark.parametrize(
    "more",
    [
        {"stop": ["-", "ab"]},
        {"stop": "b", "include_stop": True},
        {"stop_token_ids": [ord("z")], "logit_bias": {ord("z"): 50}, "include_stop": True},
        {"logit_bias": {258: 90}},
        {"logit_bias": {258: 90}, "ignore_eos": True, "skip_special_tokens": False},
        {"min_tokens": 30},
        {"banned_phrases": ["aa", "b-b"]},
        {"token_healing": True, "stop": "a"},
    ],
)
def test_whatever_ends_with_stop_satisfies_its_constraint(scripted, more):
    pattern = "[ab]{2}-[ab]{2}(-[ab]{2})?"
    choices = scripted(None).complete(">He", Knobs(regex=pattern, n=30, seed=0, **more)).choices
    assert all(choice.finish_reason == "stop" and re.fullmatch(pattern, choice.text) for choice in choices)


def test_a_stop_string_counts_once_the_constraint_is_met(scripted):
    assert scripted("a-b-c-d").complete(">", Knobs(regex="a-b.*", stop="-")).text == "a-b"


def test_a_pydantic_model_is_a_schema(scripted):
    class Light(BaseModel, extra="forbid"):
        on: bool

    assert Light.model_validate_json(scripted(None).chat(HI, Knobs(json_schema=Light)).text)


@pytest.mark.parametrize("sign", [None, "<tool_call>", "[TOOL_CALLS]", "ipython"])
@pytest.mark.parametrize("tokenizer", [None, CALL_CONTROLS], ids=["spelt", "controls"])
def test_a_required_call_is_enforced_in_each_format(scripted, sign, tokenizer):
    model = scripted(None, chat_template=f"{KNOWS_TOOLS}{{# {sign} #}}" if sign else CHATML, tokenizer=tokenizer)
    knobs = Knobs(seed=0, n=6, logit_bias={258: 90}, stop='"')
    for choice in model.chat(HI, knobs, tools=TOOLS, tool_choice="required").choices:
        assert (choice.finish_reason, choice.text) == ("tool_calls", "")
        for name, arguments in calls_of(choice):
            jsonschema.validate(arguments, {**CITY, "maxProperties": 1} if name == "weather" else {"const": {}})
    named = model.chat(HI, knobs, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}})
    assert [calls_of(choice) for choice in named.choices] == [[("time", {})]] * 6


@pytest.mark.parametrize(
    ("choice", "parallel", "count"), [("auto", None, 2), ("required", None, 2), ("auto", False, 1)]
)
def test_parallel_calls(scripted, choice, parallel, count):
    reply = f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>"
    model = scripted(reply, chat_template=KNOWS_TOOLS + "{# <tool_call> #}", tokenizer=CALL_CONTROLS)
    result = model.chat(HI, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)
    assert (calls_of(result), result.finish_reason) == ([("weather", {"city": "Oslo"})] * count, "tool_calls")
    assert len({call.id for call in result.tool_calls}) == count


def test_none_never_calls_and_auto_need_not(scripted):
    result = scripted(CALL).chat(HI, tools=TOOLS, tool_choice="none")
    assert (result.text, result.tool_calls, result.finish_reason) == (CALL, (), "stop")
    assert scripted().chat(HI, tools=TOOLS).text == "Hello there"


def test_a_call_cut_short_ends_with_length(scripted):
    cut = scripted(CALL).chat(HI, Knobs(max_tokens=38), tools=TOOLS)
    assert (cut.finish_reason, cut.tool_calls[0].arguments[:8]) == ("length", '{"city":')
    [finished] = calls_of(scripted(CALL[:-5]).chat(HI, tools=TOOLS))  # The model may not end inside a call.
    jsonschema.validate(finished[1], CITY)


def test_with_auto_a_constraint_holds_for_what_is_not_a_call(scripted):
    knobs = Knobs(choice=["Hello"])
    assert calls_of(scripted(CALL).chat(HI, knobs, tools=TOOLS)) == [("weather", {"city": "Oslo"})]
    assert scripted("Hello there").chat(HI, knobs, tools=TOOLS).text == "Hello"
    with pytest.warns(TrimtabWarning, match="choice does nothing"):
        scripted(CALL).chat(HI, knobs, tools=TOOLS, tool_choice="required")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"type": "string"}, "type object"), ({"properties": {"a": {"$dynamicRef": "#a"}}}, "dynamicRef")],
)
def test_a_tool_that_cannot_be_enforced_is_refused(scripted, parameters, message):
    with pytest.raises(RequestError, match=message):
        scripted().chat(HI, tools=[{"function": {"name": "f", "parameters": parameters}}], tool_choice="required")


def test_a_template_without_tools_is_shown_tools_calls_and_results(scripted):
    model, call = scripted(), {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    results = [{"role": "tool", "content": content, "tool_call_id": "1"} for content in ("rain", "wind")]
    model.chat([*HI, {"role": "assistant", "tool_calls": [call]}, *results], tools=TOOLS)
    prompt = model.engine.text_in()
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert f"assistant\n{CALL}<|im_end|>\n<|im_start|>user\nTool result: rain\nTool result: wind<|im_end|>" in prompt


@pytest.mark.parametrize(
    ("form", "warns"),
    [
        ("<tool_call>\n{{ call | tojson }}\n</tool_call>", False),
        ('{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}', False),
        ("[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}", False),
        ("[TOOL_CALLS]{{ call.name }}[CALL_ID]a1b2c3d4e[ARGS]{{ call.arguments | tojson }}", False),
        ("{{ raise_exception('no calls') }}", False),
        ("", False),
        ("{{ call.name }} {{ call.arguments.values() | join(' ') }}", True),
        ("{{ call.arguments | tojson }} to {{ call.name }}", True),
    ],
)
def test_auto_warns_of_a_template_whose_calls_cannot_be_read(scripted, form, warns):
    calls = "{% for call in message.tool_calls | default([]) | map(attribute='function') %}" + form + "{% endfor %}"
    model = scripted(chat_template=KNOWS_TOOLS.replace("{{ message.content }}", "{{ message.content }}" + calls))
    with pytest.warns(TrimtabWarning, match="come back as text") if warns else nullcontext():
        assert model.chat(HI, tools=TOOLS).text == "Hello there"
    assert model.chat(HI, tools=TOOLS, tool_choice={"name": "time"}).tool_calls


def test_a_prompt_that_opens_the_turn_with_more_hides_no_known_form(scripted):
    calls = "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    template = KNOWS_TOOLS.replace("content }}", "content }}" + calls).replace("assistant\n", "assistant\n<turn>")
    assert scripted(chat_template=template).chat(HI, tools=TOOLS).warnings == ()


def test_a_template_that_lists_tools_but_writes_no_calls_loses_none(scripted):
    model, call = scripted(chat_template=KNOWS_TOOLS), {"function": json.loads(CALL)}
    model.chat([*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}], tools=TOOLS)
    assert f"assistant\n{CALL}<|im_end|>\n<|im_start|>tool\nrain<|im_end|>" in model.engine.text_in()
