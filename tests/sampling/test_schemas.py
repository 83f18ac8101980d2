"""JSON schemas under random logits, with `jsonschema` as the judge."""

import datetime
import json
from importlib.metadata import version
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.sampling.cases import accepts
from trimtab import KnobError, Knobs, Sampler, TrimtabWarning


def outputs(schema, tokenizer, count, limit=1500):
    """The outputs that finish. Closing marks grow likelier as one gets long, so that most do."""
    closers = [token for token, piece in enumerate(tokenizer.pieces) if piece[:1] in b'"]},' and len(piece) < 3]
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 2, len(tokenizer) + limit).astype(np.float32)
    for seed in range(count):
        sampler = Sampler(Knobs(json_schema=schema, seed=seed), tokenizer=tokenizer)
        for position in range(limit):
            for token in sampler.forced_tokens():
                sampler.accept(token)
            if sampler.finished:
                yield tokenizer.decode(token for token in sampler.tokens if token not in tokenizer.end_tokens)
                break
            row = noise[position : position + len(tokenizer)].copy()
            row[[*closers, *tokenizer.end_tokens]] += np.log(len(tokenizer) / 300) + position / 20
            sampler.sample(row)


def judge(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    tricks: list[bool] = pydantic.Field(max_length=3)


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    neighbour: "Home | None" = None


INTEGER = {"type": "integer"}
STRING = {"type": "string"}
SCHEMAS = [
    {},
    Home.model_json_schema(),
    {"type": "integer", "minimum": 40, "exclusiveMaximum": 63, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": -0.25, "maximum": 1.5},
    {"type": "string", "pattern": r"^\d+-[é-ü]", "minLength": 3, "maxLength": 6},
    {"enum": ["🦊語", 'a"\n', 1.5, None, {"k": [1]}]},
    {"type": "array", "prefixItems": [INTEGER], "items": {"type": "null"}, "minItems": 2, "uniqueItems": False},
    {"type": "object", "patternProperties": {"^x": INTEGER}, "additionalProperties": False, "minProperties": 1},
    {"allOf": [{"properties": {"extends": INTEGER}}, {"type": "object", "required": ["extends"]}]},
]


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_finished_outputs_are_valid(schema, tokenizer):
    texts = list(outputs(schema, tokenizer, 12))
    assert len(texts) >= 6
    for text in texts:
        judge(schema).validate(json.loads(text))


@pytest.mark.parametrize(
    ("keyword", "value", "words"),
    [
        ("uniqueItems", True, "take tokens back"),
        ("not", {"multipleOf": 2}, "take tokens back"),
        ("oneOf", [{"multipleOf": 2}, {"multipleOf": 3}], "take tokens back"),
        ("pattern", "^(?!a)", "take tokens back"),
        ("minProperties", 2, "take tokens back"),
        ("pattern", "(a", "not a regular expression"),
        ("minimum", 2**53 + 1, "past 2^53"),
        ("minItems", "3", "must be an integer"),
        ("type", "text", "must be one or more of"),
        ("$ref", "#/$defs/missing", "is not in the schema"),
        ("$dynamicRef", "#a", "is not supported"),
    ],
)
def test_what_a_sampler_cannot_enforce_is_refused_by_its_place(keyword, value, words, tokenizer):
    schema = {"properties": {"a": {"items": {keyword: value}}}, "x-guidance": {"lenient": True, "coerce_one_of": True}}
    with pytest.raises(KnobError) as caught:
        Sampler(Knobs(json_schema=schema), tokenizer=tokenizer)
    assert caught.value.param == "json_schema"
    assert f"properties.a.items.{keyword} " in caught.value.faults[0].rule and words in caught.value.faults[0].rule


def test_branches_do_not_count_as_disjoint_for_having_been_narrowed(tokenizer):
    # The first becomes a schema for objects or for nothing, though it allows any array.
    schema = {"type": "array", "oneOf": [{"dependentSchemas": {"b": {"const": 1}}}, {"items": {"multipleOf": 2}}]}
    with pytest.raises(KnobError, match="oneOf is checked"):
        Sampler(Knobs(json_schema=schema), tokenizer=tokenizer)


def test_an_unknown_format_is_an_annotation_with_a_warning(tokenizer):
    with pytest.warns(TrimtabWarning, match="properties.a.format 'colour' is not known"):
        assert accepts(Knobs(json_schema={"properties": {"a": {"format": "colour"}}}), tokenizer, '{"a": "?"}')


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def when(kind, then):
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": then}


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
TAGGED = [record(kind={"const": kind, "default": kind}, n=INTEGER) for kind in ("cat", "dog")]
REWRITTEN = {
    "any names": ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"k": 1}], [{"k": ""}]),
    "listed names": (
        {"propertyNames": {"$ref": "#/$defs/E"}, "additionalProperties": INTEGER, "$defs": {"E": {"enum": ["a", "b"]}}},
        [{"a": 1, "b": 2}, {}],
        [{"c": 1}, {"a": ""}],
    ),
    "names by pattern": ({"propertyNames": {"pattern": "^[a-z]+$"}}, [{"ab": 1}], [{"A": 1}]),
    "names by length": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "tags with defaults": ({"oneOf": TAGGED}, [{"kind": "dog", "n": 1}], [{"n": 1}, {}]),
    "one set of keys": (
        {**record(w=INTEGER, h=INTEGER, r=INTEGER), "oneOf": [{"required": ["w", "h"]}, {"required": ["r"]}]},
        [{"w": 1, "h": 2}, {"r": 1}, {"w": 1, "r": 1}],
        [{"w": 1, "h": 2, "r": 3}, {"w": 1}],
    ),
    "overlapping ranges": ({**INTEGER, "oneOf": [{"maximum": 5}, {"minimum": 3}]}, [2, 6], [3, 5]),
    "titled values": ({"oneOf": [{"const": n, "title": str(n)} for n in range(500)]}, [0, 499], [500]),
    "dependencies": (
        {**record(a=INTEGER, b=INTEGER, c=INTEGER), "dependencies": {"a": ["b"], "c": record(b={"minimum": 5})}},
        [{}, {"a": 1, "b": 1}, {"b": 5, "c": 1}],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    "a condition": (
        {**record("kind", kind=STRING, zip=STRING), **when("US", record(zip={"maxLength": 2})), "else": record("zip")},
        [{"kind": "US", "zip": "12"}, {"kind": "USA", "zip": "123"}, {"kind": "U", "zip": "123"}, {"kind": "US"}],
        [{"kind": "US", "zip": "123"}, {"kind": "NO"}],
    ),
    "many conditions on one key": (
        {**record("kind", kind=INTEGER, n=INTEGER), "allOf": [when(n, record(n={"const": n})) for n in range(12)]},
        [{"kind": 11, "n": 11}, {"kind": 12, "n": 0}],
        [{"kind": 11, "n": 0}],
    ),
    "not these": ({**STRING, "not": {"enum": ["", "a.b"]}}, ["a", "a.", "a.bc", "axb"], ["", "a.b"]),
    "not both": ({**record(a=INTEGER, b=INTEGER), "not": {"required": ["a", "b"]}}, [{"a": 1}], [{"a": 1, "b": 1}]),
    "contains": ({"type": "array", "contains": {"const": 7}}, [[7], [1, 2, 7, 3]], [[], [1, 2]]),
    "unevaluated": ({**record(a=INTEGER), "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    "look-ahead": ({**STRING, "pattern": r"^(?=.*\d)(?=.*[A-Z]).{3,}$"}, ["a1B"], ["a1b", "aBc", "1B"]),
    "JavaScript's regexes": ({**STRING, "pattern": r"^{[\w-.[]\/[^]\<}$"}, ["{-/\n<}", "{[/a<}"], ["{,/a<}"]),
    "uuid4": (
        {"format": "uuid4"},
        ["0f8fad5b-d9cb-469f-a165-70867728950e"],
        ["0f8fad5b-d9cb-169f-a165-70867728950e"],
    ),
    "a format with its pattern": ({"format": "starts_with", "pattern": "^a.*"}, ["ab"], ["b"]),
    "an empty object as a list": ({"type": "object", "properties": [], "additionalProperties": False}, [{}], [[]]),
    "draft 4": (
        {**DRAFT_4, "items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": False},
        [[2]],
        [[1], [2, 2]],
    ),
    "draft 3": ({"properties": {"a": {"required": True, "divisibleBy": 2}}}, [{"a": 2}], [{}, {"a": 1}]),
    "an anchor": ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", **INTEGER}}}, [1], [""]),
}


@pytest.mark.parametrize(("schema", "good", "bad"), REWRITTEN.values(), ids=REWRITTEN)
def test_a_rewritten_schema_needs_no_check(schema, good, bad, tokenizer):
    knobs = Knobs(json_schema=schema)
    assert [value for value in good + bad if accepts(knobs, tokenizer, json.dumps(value))] == good


@pytest.mark.parametrize(("pattern", "may_go_on"), [("^n$", False), ("^(n|m)$", False), ("^(n|nn)$", True)])
def test_a_comma_is_offered_only_if_a_key_can_follow(pattern, may_go_on, tokenizer):
    schema = record("m", "n", m=INTEGER, n=INTEGER) | {
        "patternProperties": {pattern: {"minimum": 5}},
        "additionalProperties": False,
    }
    assert not accepts(Knobs(json_schema=schema), tokenizer, '{"m": 5, "n": 4}')
    sampler = Sampler(Knobs(json_schema=schema), tokenizer=tokenizer)
    for token in b'{"m": 5, "n": 5':
        sampler.accept(token)
    assert (sampler.probabilities(np.zeros(len(tokenizer)))[ord(",")] > 0) == may_go_on


@pytest.mark.skipif(version("llguidance").startswith("1.7."), reason="it lets a key hold any escape")
def test_a_listed_key_cannot_be_spelt_with_escapes(tokenizer):
    assert not accepts(Knobs(json_schema=record(a=INTEGER)), tokenizer, r'{"\u0061": "text"}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"', '"1999-12-31"'], ['"1900-02-29"', '"0000-01-01"']),
        ({"format": "date-time"}, ['"2023-02-28T01:02:03Z"'], ['"2023-02-29T01:02:03Z"', '"2023-02-28T01:02:60Z"']),
        ({"format": "time"}, ['"23:59:59+01:00"'], ['"23:59:60+01:00"']),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [0.5, 10**15], [-1]),
        ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, [2**52, 0], [2**63, -(2**63) - 1]),
        ({"type": "array", "x-guidance": {"whitespace_pattern": " +"}}, ["[1, 2]"], ["[ 1]", "[1,  2]", " []", "[] "]),
    ],
)
def test_edges(schema, good, bad, tokenizer):
    assert [text for text in good + bad if accepts(Knobs(json_schema=schema), tokenizer, str(text))] == good
