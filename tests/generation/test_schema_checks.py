"""Keywords that no grammar enforces: checked as a value closes, and drawn again. `jsonschema` is the judge."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.sampling.test_schemas import INTEGER, STRING, judge, record
from tests.scripted import THINKING_CHATML, ScriptedEngine
from trimtab import KnobError, Knobs, Model, RequestError, SamplingError
from trimtab.text.formats.description import CallFormat, ChatFormat
from trimtab.text.formats.known import FUNCTION_TAGS, HERMES

SET = {"type": "array", "items": STRING, "uniqueItems": True}
# Each schema, with the output that the model wants to write, which breaks it.
TEMPTATIONS = {
    "uniqueItems": (SET, '["oak", "elm", "oak"]'),
    "equal numbers": ({"type": "array", "items": {"type": "number"}, "uniqueItems": True}, "[1, 1.0]"),
    "equal objects": ({**SET, "items": record("a", a=INTEGER)}, '[{"a": 1}, {"a": 1}]'),
    "not": ({**STRING, "not": {"pattern": "oak"}}, '"an oak"'),
    "not, for the whole output": ({**INTEGER, "not": {"multipleOf": 2}}, "12"),
    "overlapping oneOf": ({**INTEGER, "oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "12"),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"const": 1}, "maxContains": 1}, "[1, 2, 1]"),
    "look-ahead": ({**STRING, "pattern": r"^(?!.*\.\.)[a-z.]+$"}, '"a..b"'),
    "a back-reference": ({**STRING, "pattern": r"^([ab])-\1$"}, '"a-b"'),
    "propertyNames": ({"type": "object", "propertyNames": {"not": {"pattern": "^_"}}}, '{"_a": 1}'),
    "minProperties": ({"type": "object", "additionalProperties": INTEGER, "minProperties": 2}, '{"a": 1, "a": 2}'),
    "a hard condition": ({**record("a", a=INTEGER), "if": record(a={"multipleOf": 2}), "then": False}, '{"a": 2}'),
    "overlapping patterns": ({"patternProperties": {"a": {"minimum": 5}, "b": INTEGER}}, '{"ab": 1}'),
    "unevaluated": (
        {"anyOf": [record(a=INTEGER), record("b", b=INTEGER)], "unevaluatedProperties": False},
        '{"a": 1, "b": "x"}',
    ),
    "inside a union": (
        {"anyOf": [record("s", "n", s=SET, n=INTEGER), record("s", "n", s={"type": "array"}, n=STRING)]},
        '{"s": ["a", "a"], "n": 1}',
    ),
    "a recursive intersection": (
        {**record(next={"$ref": "#", "required": ["n"]}, n=INTEGER), "additionalProperties": False},
        '{"next": {}}',
    ),
    "a regex": ({"format": "regex"}, '"(a"'),
}


def closing(model):
    """Off its script the model writes noise. This makes it end its values soon."""
    return {ord(mark): 3.0 for mark in '"]}'} | dict.fromkeys(model.engine.tokenizer.end_tokens, 3.0)


def wanting(model, text):
    """The model writes `text`, and goes on with it from the same length where it was made to stray."""
    tokenizer = model.engine.tokenizer

    def logits(tokens):
        written = b"".join(tokenizer.pieces[token] for token in tokens).rpartition(b"assistant\n")[2]
        row = np.random.default_rng(len(written)).random(len(tokenizer))
        row[[*range(32), *range(127, len(tokenizer))]] -= 10
        row[list(closing(model))] += 12 if len(written) >= len(text) else 0
        if len(written) < len(text):
            row[ord(text[len(written)])] = 20
        return row

    model.engine.logits = logits
    return model


@pytest.mark.parametrize(("schema", "wanted"), TEMPTATIONS.values(), ids=TEMPTATIONS)
def test_a_value_that_fails_is_drawn_again(scripted, schema, wanted):
    assert not judge(schema).is_valid(json.loads(wanted))
    model = wanting(scripted(), wanted)
    knobs = Knobs(json_schema=schema, seed=1, max_tokens=200, logprobs=0)
    result = model.chat(HI, knobs)
    assert result.finish_reason == "stop"
    judge(schema).validate(json.loads(result.text))
    assert b"".join(token.bytes for token in result.tokens if not token.special).decode() == result.text
    assert "".join(delta.text for delta in model.stream_chat(HI, knobs)) == result.text


@pytest.mark.parametrize("seed", range(4))
def test_drafts_change_nothing(scripted, seed):
    knobs = Knobs(json_schema=record("a", "b", a=SET, b=SET), seed=seed, temperature=3, max_tokens=150)
    wanted = '{"a": ["oak", "elm", "oak", "elm"], "b": ["oak", "elm", "oak", "elm"]}'
    messages = [{"role": "user", "content": wanted}]
    drafted, plain = (wanting(scripted(draft=draft), wanted) for draft in ("lookup", "off"))
    assert drafted.chat(messages, knobs).text == plain.chat(messages, knobs).text


def test_a_failure_deep_in_a_recursive_union_is_found_at_once(scripted):
    branches = [record(k={"$ref": "#"}, **{name: INTEGER}) for name in "abc"]
    wanted = '{"k": ' * 30 + '["a", "a"]' + "}" * 30
    text = wanting(scripted(), wanted).chat(HI, json_schema={"anyOf": [*branches, SET]}, temperature=0).text
    assert text.startswith('{"k": ' * 30 + '["a", "') and text != wanted


def test_a_valid_value_costs_no_redraw(scripted):
    model = wanting(scripted(draft="off"), '["oak", "elm"]')
    assert model.chat(HI, json_schema=SET, temperature=0).text == '["oak", "elm"]'
    assert model.engine.evaluated("decode") < len('["oak", "elm"]')


def test_only_the_value_at_fault_is_drawn_again_and_only_its_holder_is_held(scripted):
    schema = record("name", "tags", "note", name=STRING, tags=SET, note=STRING)
    model = wanting(scripted(draft="off"), '{"name": "Al", "tags": ["oak", "elm", "oak"], "note": "Hi"}')
    text = model.chat(HI, json_schema=schema, temperature=0).text
    assert text.startswith('{"name": "Al", "tags": ["oak", "elm", "') and '"oak"]' not in text

    def fault(call):
        return model.engine.text_in(call.slots[0]).endswith('"tags": ["oak", ') and SamplingError("stopped")

    model.engine.fault = fault
    pieces = []
    with pytest.raises(SamplingError):
        pieces.extend(model.stream_chat([{"role": "user", "content": "Again"}], json_schema=schema, temperature=0))
    assert "".join(delta.text for delta in pieces) == '{"name": "Al", "tags": '


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_small_space_is_searched_to_its_end_against_any_bias(scripted, temperature):
    schema = {**SET, "items": {**INTEGER, "minimum": 1, "maximum": 12}, "minItems": 12, "maxItems": 12}
    result = scripted(None).chat(HI, json_schema=schema, logit_bias={ord("1"): 100}, temperature=temperature, seed=0)
    assert sorted(json.loads(result.text)) == list(range(1, 13))


DIGIT = {**INTEGER, "minimum": 0, "maximum": 9}
SIX_DIGITS = {"type": "array", "items": DIGIT, "minItems": 6, "maxItems": 6}
SEVENS = {"contains": {"const": 7}}
RARE = {
    "minContains": SIX_DIGITS | SEVENS | {"minContains": 3},
    "all of them": SIX_DIGITS | SEVENS | {"minContains": 6},
    "exactly": SIX_DIGITS | SEVENS | {"minContains": 3, "maxContains": 3},
    "maxContains": SIX_DIGITS | {"contains": {"minimum": 2}, "minContains": 0, "maxContains": 1},
    "words": {"type": "array", "items": STRING | {"maxLength": 6}, "contains": {"const": "needle"}, "minContains": 2},
    "every digit": SIX_DIGITS | {"minItems": 10, "maxItems": 10, "uniqueItems": True},
    "every letter": {**SET, "items": {"enum": list("abcdefghijklmnopqrstuvwxyz")}, "minItems": 26},
    "a ranking": {**SET, "items": {**INTEGER, "minimum": 1, "maximum": 20}, "minItems": 20},
    "both": SIX_DIGITS | {"uniqueItems": True, "contains": {"minimum": 7}, "minContains": 3},
    "a back-reference": {**STRING, "pattern": r"^([a-z]{3})-\1$"},
    "two of them": record("code", code={**STRING, "pattern": r"^([é\"a-c]{2,5})(\d\d)=\2\1!$"}),
}


@pytest.mark.parametrize("schema", RARE.values(), ids=RARE)
@pytest.mark.parametrize("seeds", [2, pytest.param(40, marks=pytest.mark.sweep)])
def test_a_value_that_chance_would_seldom_hit_on_is_always_found(scripted, schema, seeds):
    model = scripted(None)
    for reply in model.chat(HI, json_schema=schema, seed=0, n=seeds, logit_bias=closing(model)).choices:
        assert reply.finish_reason == "stop"
        judge(schema).validate(json.loads(reply.text))


@pytest.mark.parametrize("name", ["minContains", "a back-reference"])
def test_the_real_model_finds_them_too(smol, name):
    for reply in smol.chat(HI, json_schema=RARE[name], seed=0, n=4, max_tokens=40).choices:
        assert reply.finish_reason == "stop"
        judge(RARE[name]).validate(json.loads(reply.text))


def test_a_list_ends_when_no_new_item_is_left(scripted):
    schema = {**SET, "items": {"type": "boolean"}}
    result = wanting(scripted(), "[true, false, true, true]").chat(HI, json_schema=schema, temperature=0)
    assert result.text == "[true, false]"


@pytest.mark.parametrize("items", [{"type": "boolean"}, {**STRING, "not": {"pattern": ""}}], ids=["finite", "endless"])
def test_with_no_way_the_work_is_bounded_and_the_error_names_the_place(scripted, items):
    model = scripted(None, draft="off")
    schema = record("flags", flags={**SET, "items": items, "minItems": 3})
    with pytest.raises(SamplingError, match=r"satisfies the schema: flags\[\] keeps failing (uniqueItems|not)"):
        model.chat(HI, json_schema=schema, logit_bias=closing(model), seed=0)
    assert model.engine.evaluated("decode") < 1500


def test_a_reply_cut_short_lets_out_what_was_held(scripted):
    result = wanting(scripted(), '["oak", "elm"]').chat(HI, json_schema=SET, temperature=0, max_tokens=9)
    assert (result.text, result.finish_reason) == ('["oak", "', "length")


def test_a_stop_cannot_cut_a_number_into_one_that_fails(scripted):
    schema = {**INTEGER, "not": {"multipleOf": 2}}
    assert wanting(scripted(), "123").chat(HI, json_schema=schema, temperature=0, stop="3").text == "123"


def test_banned_phrases_still_hold(scripted):
    model = wanting(scripted(), '["oak", "elm", "elm"]')
    text = model.chat(HI, json_schema=SET, temperature=0, banned_phrases=["oak"]).text
    assert "oak" not in text and len(set(json.loads(text))) == 3


def test_after_reasoning(scripted):
    model = scripted(["<think>", '["a", "a"]', "</think>", '["a", "a"]'], chat_template=THINKING_CHATML)
    result = model.chat(HI, json_schema=SET, temperature=0, logit_bias=closing(model))
    assert result.reasoning == '["a", "a"]' and judge(SET).is_valid(json.loads(result.text))


def test_after_a_healed_prompt(scripted):
    model = scripted('Say the["a", "a"]')
    result = model.complete("Say the", json_schema=SET, temperature=0, token_healing=True, logit_bias=closing(model))
    assert result.text.startswith('["a"') and judge(SET).is_valid(json.loads(result.text))


def tools(**schemas):
    return [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]


EITHER = {**record(a=INTEGER, b=INTEGER), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
PYTHON_LIST = CallFormat(
    open="[",
    call="{name}({arguments})",
    separator=", ",
    close="]",
    argument="{key}={value}",
    argument_separator=", ",
    quote='"',
)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("form", [HERMES, FUNCTION_TAGS, PYTHON_LIST], ids=["JSON", "tags", "Python"])
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (record("tags", tags=SET), {"tags": ["oak", "elm", "oak"]}),
        (record("n", n={"oneOf": [{**INTEGER, "maximum": 5}, {**INTEGER, "minimum": 3}]}), {"n": 4}),
        (EITHER, {"a": 1, "b": 2}),
        ({**record(a=INTEGER, b=INTEGER), "maxProperties": 1}, {"a": 1, "b": 2}),
    ],
    ids=["uniqueItems", "oneOf", "one key of two", "maxProperties"],
)
def test_a_calls_arguments_are_checked_in_any_form(form, choice, schema, arguments):
    wanted = form.write([{"id": "abcdefghi", "function": {"name": "plant", "arguments": arguments}}])
    with Model(ScriptedEngine(), "scripted", chat_format=ChatFormat(calls=(form,))) as model:
        given = tools(rest={}, plant=schema)
        result = wanting(model, wanted).chat(HI, tools=given, tool_choice=choice, temperature=0, max_tokens=200)
    [call] = result.tool_calls
    assert (call.name, result.finish_reason, result.warnings) == ("plant", "tool_calls", ())
    judge(schema).validate(json.loads(call.arguments))


def test_an_answer_beside_tools_is_checked(scripted):
    result = wanting(scripted(), '["a", "a"]').chat(HI, tools=tools(rest={}), json_schema=SET, temperature=0)
    assert judge(SET).is_valid(json.loads(result.text))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"pattern": "(a"}, r"properties\.to\.pattern '\(a' is not a regular expression"),
        ({"minLength": -1}, r"properties\.to\.minLength must be"),
        ({**INTEGER, "minimum": 2, "maximum": 1}, "Unsatisfiable.*'to'"),
    ],
)
def test_an_error_names_the_tool_and_the_property(scripted, bad, words):
    given = tools(rest={}, wait=record(n=INTEGER), send=record("to", to=bad))
    with pytest.raises(RequestError, match=f"in the tool send, {words}"):
        scripted().chat(HI, tools=given, tool_choice="required")


def test_an_unknown_format_earns_a_warning(scripted):
    given = tools(paint=record(c={**STRING, "format": "colour"}))
    with pytest.warns(match="in the tool paint, properties.c.format 'colour' is not known"):
        scripted().chat(HI, tools=given, max_tokens=1)


def test_a_pattern_that_backtracks_for_ever_fails_its_own_request(scripted):
    model = wanting(scripted(), f'"{"a" * 60}"')
    with pytest.raises(SamplingError, match="could not be checked"):
        model.chat(HI, json_schema={**STRING, "not": {"pattern": r"^(a|a|aa)+\1b"}}, temperature=0)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::trimtab.TrimtabWarning")
def test_a_corpus_of_real_schemas(scripted):
    """`TRIMTAB_SCHEMAS` names a file of JSON lines, each with a "name" and a "schema"."""
    if "TRIMTAB_SCHEMAS" not in os.environ:
        pytest.skip("TRIMTAB_SCHEMAS is not set")
    entries = list(map(json.loads, Path(os.environ["TRIMTAB_SCHEMAS"]).read_text("utf-8").splitlines()))
    model = scripted(None, context=512)
    refused = {}
    finished = 0
    for entry in entries:
        try:
            result = model.chat(HI, json_schema=entry["schema"], n=2, seed=0, logit_bias=closing(model))
        except KnobError as error:
            refused[entry["name"]] = error.faults[0].rule
            continue
        texts = [choice.text for choice in result.choices if choice.finish_reason == "stop"]
        assert [text for text in texts if not judge(entry["schema"]).is_valid(json.loads(text))] == [], entry["name"]
        finished += len(texts)
    print(f"{len(entries) - len(refused)} of {len(entries)} accepted; {finished} outputs finished", refused)
    assert len(refused) <= 0.03 * len(entries) and finished >= len(entries)
