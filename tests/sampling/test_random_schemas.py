"""Random schemas, with `jsonschema` as the judge of what their grammars and checks let through."""

import json
import random

import jsonschema
import pytest

from trimtab import KnobError, Knobs
from trimtab.constraints import preflight
from trimtab.constraints.grammar import compile_grammar

KEYS = ["a", "b", "c"]
SCALARS = [None, True, 0, 1, 2, 3, 1.5, "", "a", "b", "ab"]
TYPES = ["object", "object", "array", "string", "integer", "number", ["string", "null"], ["object", "integer"]]


def random_value(rng, depth=2):
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))] if kind < 0.6 else rng.choice(SCALARS)


def random_schema(rng, depth, *, nested=False):
    def same():
        return rng.random() < 0.7 if rng.random() < 0.05 else random_schema(rng, depth - 1, nested=nested)

    def inner():
        return random_schema(rng, depth - 1, nested=True)

    def condition_on_a(value):
        further = rng.choice([{}, {"required": ["a"]}, {"type": "object"}])
        return {"if": {"properties": {"a": {"const": value}}, **further}, rng.choice(["then", "else"]): same()}

    counted = ["minimum", "exclusiveMaximum", "minLength", "maxItems", "minProperties", "maxProperties"]
    simple = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.choice(TYPES)},
        lambda: rng.choice([{"enum": rng.sample(SCALARS, 3)}, {"const": rng.choice(SCALARS)}]),
        lambda: {"required": rng.sample(KEYS, rng.randint(1, 2))},
        lambda: {rng.choice(counted): rng.randrange(3)},
        lambda: {rng.choice(counted): rng.randrange(3)},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(?!a)", "^(?=.*b)a", "^(a|b)$"])},
        lambda: rng.choice([{"uniqueItems": True}, {"multipleOf": 2}]),
        lambda: {"dependentRequired": {rng.choice(KEYS): rng.sample(KEYS, 1)}},
    ]
    compound = [
        *[lambda: {"properties": {key: inner() for key in rng.sample(KEYS, rng.randint(1, 3))}}] * 3,
        lambda: {"additionalProperties": rng.choice([False, inner()])},
        lambda: {"patternProperties": {each: inner() for each in rng.sample(["^a$", "^[ab]", "c"], rng.randint(1, 2))}},
        lambda: {"propertyNames": rng.choice([{"enum": ["a", "b"]}, {"pattern": "^[bc]"}, inner()])},
        lambda: {rng.choice(["items", "contains"]): inner()},
        lambda: {"prefixItems": [inner()]},
        *[lambda: {rng.choice(["oneOf", "oneOf", "anyOf", "allOf"]): [same() for _ in range(rng.randint(2, 3))]}] * 3,
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": rng.choice([True, same()])},
        lambda: {"allOf": list(map(condition_on_a, rng.sample(SCALARS, 2)))},
        lambda: {"dependentSchemas": {rng.choice(KEYS): same()}},
        lambda: {rng.choice(["unevaluatedProperties", "unevaluatedItems"]): False},
    ]
    schema = {"$ref": "#"} if nested and rng.random() < 0.05 else {}
    for _ in range(rng.randint(1, 3)):
        schema |= rng.choice(compound if depth and rng.random() < 0.65 else simple)()
    return schema


def takes(grammar, text):
    matcher = grammar.matcher.deep_copy()
    return matcher.try_consume_tokens(list(text)) == len(text) and matcher.is_accepting()


def meets_a_dead_end(grammar, rng):
    matcher = grammar.matcher.deep_copy()
    for _ in range(25):
        allowed = [token for token, flag in enumerate(matcher.compute_logit_bias()[:256]) if flag]
        if not allowed:
            return matcher.is_error()
        telling = [token for token in allowed if token in b'",abc{[1']
        matcher.consume_token(rng.choice(telling if telling and rng.random() < 0.85 else allowed))
    return False


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.sweep)])
def test_nothing_invalid_gets_through_and_little_that_is_valid_is_lost(count, tokenizer, monkeypatch):
    monkeypatch.setattr(preflight, "is_affordable", lambda *_: True)
    valid = lost = 0
    for seed in range(count):
        rng = random.Random(seed)
        schema = random_schema(rng, rng.choice([1, 2, 2, 3]))
        judge = jsonschema.Draft202012Validator(schema)
        try:
            grammar = compile_grammar(Knobs(json_schema=schema), tokenizer, takes_back=True)
        except KnobError:
            grammar = None
        for value in [*SCALARS, *(random_value(rng) for _ in range(30))]:
            text = json.dumps(value).encode()
            is_valid = judge.is_valid(value)
            if grammar and takes(grammar, text):
                passes = grammar.watchlist is None or grammar.watchlist.passes_as_answer(text)
                assert passes == is_valid, (seed, schema, value)
            elif is_valid:
                lost += 1  # Mostly for the order of its keys.
            valid += is_valid
        assert not (grammar and meets_a_dead_end(grammar, rng)), (seed, schema)
    assert lost < 0.15 * valid
