"""JSON schemas under random logits, with `jsonschema` as the judge."""

import datetime
import json
import os
import re
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.sampling.cases import accepts
from trimtab import KnobError, Knobs, Sampler

KEYWORD = re.compile(r"[\w$]+")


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
    ("keyword", "value"),
    [
        ("not", INTEGER),
        ("uniqueItems", True),
        ("dependentRequired", {"a": ["b"]}),
        ("oneOf", [INTEGER, {"minimum": 2}]),
        ("format", "colour"),
        ("divisibleBy", 2),
        ("minProperties", 2),
        ("minimum", 2**53 + 1),
        ("const", {"id": [2**53 + 1]}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_name(keyword, value, tokenizer):
    schema = {"properties": {"a": {"items": {keyword: value}}}, "x-guidance": {"lenient": True, "coerce_one_of": True}}
    with pytest.raises(KnobError) as caught:
        Sampler(Knobs(json_schema=schema), tokenizer=tokenizer)
    assert (caught.value.param, keyword in caught.value.faults[0].rule) == ("json_schema", True)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"', '"1999-12-31"'], ['"1900-02-29"', '"0000-01-01"']),
        ({"format": "date-time"}, ['"2023-02-28T01:02:03Z"'], ['"2023-02-29T01:02:03Z"']),
        ({"type": "number", "minimum": 0, "maximum": 1.7e308}, [0.5, 10**15], [-1]),
        ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, [2**52, 0], [2**63, -(2**63) - 1]),
        ({"type": "array", "x-guidance": {"whitespace_pattern": " +"}}, ["[1, 2]"], ["[ 1]", "[1,  2]", " []", "[] "]),
    ],
)
def test_edges(schema, good, bad, tokenizer):
    assert [text for text in good + bad if accepts(Knobs(json_schema=schema), tokenizer, str(text))] == good


@pytest.mark.sweep
def test_a_corpus_of_real_schemas(smol):
    """`TRIMTAB_SCHEMAS` names a file of JSON lines, each with a "name" and a "schema"."""
    if "TRIMTAB_SCHEMAS" not in os.environ:
        pytest.skip("TRIMTAB_SCHEMAS is not set")
    entries = list(map(json.loads, Path(os.environ["TRIMTAB_SCHEMAS"]).read_text("utf-8").splitlines()))
    refused, finished = {}, []
    for entry in entries:
        try:
            texts = list(outputs(entry["schema"], smol.tokenizer, 10))
        except KnobError as error:
            refused[entry["name"]] = rule = error.faults[0].rule
            assert any(f'"{word}":' in json.dumps(entry["schema"]) for word in KEYWORD.findall(rule)), rule
            continue
        finished.append(len(texts))
        assert [text for text in texts if not judge(entry["schema"]).is_valid(json.loads(text))] == [], entry["name"]
    print(f"{len(finished)} of {len(entries)} accepted; {sum(finished)} outputs, none for {finished.count(0)}", refused)
    assert len(finished) >= 0.85 * len(entries) and sum(finished) >= 5 * len(finished)
