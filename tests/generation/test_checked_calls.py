"""Every call that a reply finishes with satisfies its tool's schema, in whatever form the model began it."""

import json
import random

import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.generation.test_formats import THINKS, calls_of, drawing_from, recite
from tests.generation.test_schema_checks import SET, tools
from tests.sampling.test_schemas import INTEGER, STRING, judge, record
from tests.scripted import CHATML, ScriptedEngine, small_tokenizer
from tests.text.families import CALLS, FAMILIES
from trimtab import Model, SamplingError, TrimtabWarning
from trimtab.text.formats.description import CallFormat, ChatFormat
from trimtab.text.formats.known import COMMON_CALLS, PLAIN

TOWN = record("town", town=STRING)
WEATHER = tools(weather=TOWN)
GOOD = '{"name": "weather", "arguments": {"town": "Oslo"}}'
IN_TAGS = "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>"
FAULTY = {
    "arguments first": '{"arguments": {"town": 5}, "name": "weather"}',
    "no arguments": '<tool_call>{"name": "weather"}',
    "arguments in a string": json.dumps({"arguments": '{"town": 5}', "name": "weather"}),
    "another family's tags": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>",
    "malformed tags": "<tool_call>\n<function=weather>\n!",
    "an end token half-way": "<tool_call>\n<function=weather>\n<parameter=town>\nOs",
}


def correcting(model, first, second=GOOD):
    """The model writes `first` and would then end. If it is made to go on, it writes `second`."""

    def reply(text):
        written = text.rpartition("assistant\n")[2]
        return first + second if written.startswith(first) and written != first else first

    model.engine.reply = reply
    return model


@pytest.mark.parametrize("first", FAULTY.values(), ids=FAULTY)
@pytest.mark.parametrize("knobs", [{}, {"parallel_tool_calls": False}, {"banned_phrases": "}!"}, {"stop": "Os"}])
def test_a_call_that_fails_is_never_seen_and_is_written_again(scripted, first, knobs):
    model = correcting(scripted(strict=True), first)
    result = model.chat(HI, tools=WEATHER, temperature=0, **knobs)
    assert (result.text, calls_of(result), result.finish_reason) == ("", [("weather", {"town": "Oslo"})], "tool_calls")
    pieces = [piece for delta in model.stream_chat(HI, tools=WEATHER, temperature=0, **knobs) for piece in delta.calls]
    assert {piece.index for piece in pieces} == {0}
    assert "".join(piece.arguments for piece in pieces) == '{"town": "Oslo"}'


def test_a_stop_token_does_not_end_a_call_half_way(scripted):
    model = correcting(scripted(), FAULTY["an end token half-way"] + "!")
    result = model.chat(HI, tools=WEATHER, temperature=0, stop_token_ids=[ord("!")], max_tokens=60)
    assert result.finish_reason == "length"


def test_a_valid_call_in_any_form_is_kept_as_it_is(scripted):
    reply = (
        IN_TAGS.format("<parameter=town>Lima</parameter>")
        + '<tool_call>{"arguments": {"town": "Oslo"}, "name": "weather"}'
    )
    result = recite(scripted(), reply, tools=WEATHER)
    assert calls_of(result) == [("weather", {"town": "Lima"}), ("weather", {"town": "Oslo"})]
    assert b"".join(token.bytes for token in result.tokens).decode() == reply


def test_a_call_that_goes_wrong_in_the_token_that_opens_it(scripted):
    first = '{"name": "weather", "arguments": {"city": 1}'
    model = correcting(scripted(tokenizer=small_tokenizer([': {"city'])), first)
    assert calls_of(model.chat(HI, tools=WEATHER, temperature=0)) == [("weather", {"town": "Oslo"})]


def test_the_call_that_is_written_again_is_checked_too_after_reasoning(scripted):
    first = 'Hm</think>{"arguments": {}, "name": "plant"}'
    model = scripted(chat_template=CHATML + "<think>{# </think> #}")
    correcting(model, "<think>" + first, '{"name": "plant", "arguments": {"tags": ["a", "a"]}}')
    result = model.chat(HI, tools=tools(plant=record("tags", tags=SET)), temperature=0, logit_bias={34: 3, 93: 3})
    [(_, arguments)] = calls_of(result)
    assert (result.reasoning, arguments["tags"].count("a")) == ("Hm", 1)


def test_a_call_beside_a_constraint_is_checked_after_reasoning(family):
    reply = '<think>Hm</think><tool_call>\n{"name": "plant", "arguments": {"tags": ["a", "a"]}}\n</tool_call>'
    options = {"tools": tools(plant=record("tags", tags=SET)), "json_schema": STRING, "parallel_tool_calls": False}
    [(_, arguments)] = calls_of(tempted(family("hermes", more=THINKS), reply, 0).chat(HI, seed=0, **options))
    assert arguments["tags"].count("a") == 1


def test_an_unknown_tool_is_never_called(scripted, family):
    reply = '<tool_call>\n{"name": "news", "arguments": {}}\n</tool_call>'
    foreign = recite(scripted(), reply, tools=WEATHER)
    assert (foreign.text, foreign.tool_calls, foreign.finish_reason) == (reply, (), "stop")
    assert calls_of(recite(family("hermes"), reply, tools=tools(time={}), parallel_tool_calls=False)) == [("time", {})]


@pytest.mark.parametrize("name", ["hermes", "glm"])
@pytest.mark.parametrize(
    ("odd", "warning"),
    [
        ({"properties": {"n": INTEGER | {"maximum": 4}, "x": {"type": "str"}}}, "properties.x.type must be"),
        ({"properties": {"n": INTEGER | {"maximum": 4}}, "type": "dict"}, "must be of type object"),
        ({"properties": {"n": {"$dynamicRef": "#n"}}, "$defs": {"n": {"$dynamicAnchor": "n", "maximum": 4}}}, None),
        ({"properties": {"n": INTEGER | {"maximum": 4}, "x": {"const": 2**60}}}, None),
        ({"patternProperties": {"^n$": INTEGER | {"maximum": 4}}}, None),
    ],
)
def test_what_can_be_read_of_a_schema_holds_where_no_grammar_takes_it_all(family, recwarn, name, odd, warning):
    model = family(name)
    reply = model.planner.chat.format.calls[0].write([{"id": "a", "function": {"name": "f", "arguments": {"n": 7}}}])
    result = recite(
        model, reply, tools=tools(f=odd), logit_bias={ord("3"): 2, ord("7"): -37}, parallel_tool_calls=False
    )
    assert calls_of(result) == [("f", {"n": 3})]
    assert [warning in str(each.message) for each in recwarn if each.category is TrimtabWarning] == [True] * bool(
        warning
    )


INLINE_TAGS = CallFormat(
    call='<invoke name="{name}">{arguments}\n</invoke>',
    argument='\n<parameter name="{key}">{value}</parameter>',
    opener="<invoke",
)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "markers", "text"),
    [
        ("qwen coder", "control", "It ends with </parameter> and no more"),
        ("qwen coder", "control", "a</parameter>\n</function>\n<parameter=list>\n1</parameter>"),
        ("qwen coder", "spelt", "</parameter> first,\n</parameter> again"),
        ("glm", "ordinary", "Use </arg_value> there"),
        ("glm", "spelt", "</arg_value>, then"),
        ("deepseek v4", "spelt", "Use </｜DSML｜parameter> there"),
        ("inline", None, "Use </parameter> there"),
    ],
)
def test_a_closing_tag_inside_a_value_is_part_of_it(family, name, markers, text, choice):
    arguments = {"text": text, "list": [text + "<"], "any": text, "empty": ""}
    schema = record(text=STRING, list={"type": "array"}, any={}, empty=STRING)
    with Model(ScriptedEngine(context=4096), "inline", chat_format=ChatFormat(calls=(INLINE_TAGS,))) as inline:
        model = family(name, markers) if markers else inline
        reply = model.planner.chat.format.calls[0].write(
            [{"id": "a", "function": {"name": "f", "arguments": arguments}}]
        )
        assert calls_of(recite(model, reply, tools=tools(f=schema), tool_choice=choice)) == [("f", arguments)]


@pytest.mark.parametrize("name", ["qwen coder", "glm", "gemma 4"])
def test_a_bare_string_with_a_large_max_length_can_close(family, name):
    schema = record("city", city=STRING | {"maxLength": 65535}, days=INTEGER)
    result = recite(family(name, "spelt"), FAMILIES[name].reply, tools=tools(weather=schema, time={}))
    assert calls_of(result) == CALLS


def test_a_faulty_call_that_comes_to_light_only_after_the_end_is_an_error(scripted):
    with pytest.raises(SamplingError, match="the call to weather fails its schema's required"):
        recite(scripted(), '{"name": "<tool_call>{"name": "weather"}', tools=WEATHER)


def test_a_constrained_answer_keeps_what_looks_like_a_call(scripted):
    text = json.dumps("See <tool_call><function=weather></function>")
    result = recite(scripted(), text, tools=WEATHER, json_schema=STRING)
    assert (result.text, result.tool_calls) == (text, ())


@pytest.mark.parametrize("first", [FAULTY["arguments first"], '{"name": "weather", "arguments": {"town": 5}'])
def test_a_faulty_call_cannot_pass_as_the_answer_that_a_schema_allows(scripted, first):
    result = correcting(scripted(), first).chat(HI, tools=WEATHER, json_schema={"type": "object"}, temperature=0)
    assert (result.text, calls_of(result)) == ("", [("weather", {"town": "Oslo"})])


def test_a_reply_that_the_grammar_let_through_still_does_not_finish(scripted):
    """As a float, which is how any client reads it, this number is 1."""
    schema = {"type": "number", "exclusiveMaximum": 1}
    with pytest.raises(SamplingError, match="the answer fails its schema's exclusiveMaximum"):
        recite(scripted(), "0." + "9" * 20, json_schema=schema)


SCHEMA = record(
    "town",
    "days",
    town=STRING | {"maxLength": 12},
    days=INTEGER | {"minimum": 1, "maximum": 9},
    tags={**SET, "items": {"enum": ["a", "b", "</arg_value>"]}},
    note={"anyOf": [STRING | {"maxLength": 30}, {"type": "array", "items": INTEGER, "maxItems": 2}]},
)
VALUES = ["Oslo", "", 3, 70, ["a", "a"], ["b"], [1], None, "a</parameter>b", "\n</parameter>", "</arg_value>", "[1]"]


def tempting_call(chance, forms):
    """A call in some family's form, which may be wrong in any way."""
    arguments = {"town": "Oslo", "days": 3} if chance.random() < 0.6 else {}
    arguments |= {
        key: chance.choice(VALUES) for key in chance.sample([*SCHEMA["properties"], "x"], chance.randint(0, 2))
    }
    call = {"name": chance.choice(["weather"] * 6 + ["time", "news"]), "arguments": arguments}
    whole = [dict(reversed(call.items())), {"name": call["name"]}, call | {"arguments": json.dumps(arguments)}]
    if chance.random() < 0.25:
        return chance.choice(["", "<tool_call>"]) + json.dumps(chance.choice(whole))
    return chance.choice(forms).write([{"id": "abcdefghi", "function": call}])


def tempted(model, text, seed):
    """It writes `text` for as long as it may, and then noise that soon closes whatever is open."""
    tokenizer = model.tokenizer
    script = [*tokenizer.encode(text, parse_special=True), tokenizer.end_tokens[-1]]

    def row_after(written):
        row = np.random.default_rng([seed, len(written), *written[-3:]]).random(len(tokenizer))
        row[[*b'"]})<', *tokenizer.special]] += 3
        row[list(tokenizer.end_tokens)] += 5
        if written == script[: len(written)] and len(written) < len(script):
            row[script[len(written)]] = 40
        return row

    return drawing_from(model, row_after)


@pytest.mark.parametrize("name", [*FAMILIES, "no format"])
@pytest.mark.parametrize("rounds", [12, pytest.param(120, marks=pytest.mark.sweep)])
def test_whatever_the_model_wants_to_write_a_finished_call_is_valid(scripted, family, name, rounds):
    chance = random.Random(name)
    markers = chance.choice(["control", "ordinary"]) if rounds < 100 else "spelt"
    model = family(name, markers, THINKS) if name in FAMILIES else scripted(context=4096)
    forms = [*(model.planner.chat.format.calls or [PLAIN])[:1] * 6, *COMMON_CALLS]
    schemas = {"weather": SCHEMA, "time": record()}
    finished = 0
    for seed in range(rounds):
        text = chance.choice(["", "", "So: ", "<think>Hm</think>", "<think>Hm"])
        text += "".join(tempting_call(chance, forms) for _ in range(chance.randint(1, 2)))
        text = text[: chance.randrange(len(text))] if chance.random() < 0.25 else text
        choice = chance.choice(["auto"] * 4 + ["required", {"name": "weather"}])
        options = {"tool_choice": choice, "parallel_tool_calls": chance.random() < 0.7}
        if choice == "auto" and rounds > 100:
            options |= chance.choice([{}, {"banned_phrases": ["}!", "Oslo!"]}, {"json_schema": {"type": "object"}}])
        result = tempted(model, text, seed).chat(HI, tools=tools(**schemas), seed=seed, max_tokens=500, **options)
        if result.finish_reason == "length":
            continue
        calls = calls_of(result)
        finished += bool(calls)
        assert all(judge(schemas[tool]).is_valid(arguments) for tool, arguments in calls), text
        assert calls or choice == "auto", text
        assert len(calls) <= 1 or options["parallel_tool_calls"], text
        assert isinstance(choice, str) or [tool for tool, _ in calls] == ["weather"], text
    assert finished >= rounds / 4
