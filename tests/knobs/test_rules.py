"""Each knob's rule, written out again by hand so that a slip in the declaration shows."""

import enum
import json
import math

import jsonschema
import numpy as np
import pydantic
import pytest

from trimtab import KnobError, Knobs
from trimtab.knobs import KNOBS

TINY, OVER_ONE, UNDER_ONE, OVER_TWO = 5e-324, math.nextafter(1, 2), math.nextafter(1, 0), math.nextafter(2, 3)
NOT_NEGATIVE, SHARE, MASS = ([0, TINY, 1e308], [-TINY]), ([0, 1], [-TINY, OVER_ONE]), ([TINY, 1], [0, OVER_ONE])
PENALTY, COUNT, POSITIVE = ([-2, 2], [-OVER_TWO, OVER_TWO]), ([0, 10**30], [-1]), ([1, 10**30], [0, -1])
FLAG, TEXT = ([True, False], [0, 1, "true"]), (["a"], ["", 1, ["a"]])
IDS = ([[], [0, 5, 5]], [5, [-1], [True], ["5"], [None], [[5]], {"5": 1}])
TEXTS = ([[], ["a", "é\n"]], ["", [""], ["a", 1], [None], 5])

# knob: default, values at the edge that pass, values that fail
NUMBERS = {
    "temperature": (1, *NOT_NEGATIVE),
    "top_p": (1, *MASS),
    "min_p": (0, *SHARE),
    "typical_p": (1, *MASS),
    "tail_free_z": (1, *MASS),
    "repetition_penalty": (1, [TINY, 100], [0, -1]),
    "frequency_penalty": (0, *PENALTY),
    "presence_penalty": (0, *PENALTY),
    "dynatemp_range": (0, *NOT_NEGATIVE),
    "dynatemp_exponent": (1, *NOT_NEGATIVE),
    "smoothing_factor": (0, *NOT_NEGATIVE),
    "smoothing_curve": (1, [1, 3], [UNDER_ONE, 3.01]),
    "mirostat_tau": (5, *NOT_NEGATIVE),
    "mirostat_eta": (0.1, *NOT_NEGATIVE),
    "adaptive_target": (-1, [-5, 0, 1], [OVER_ONE]),
    "adaptive_decay": (0.9, [0, 0.99], [-TINY, 1]),
    "top_n_sigma": (0, *NOT_NEGATIVE),
    "top_a": (0, *SHARE),
    "epsilon_cutoff": (0, *SHARE),
    "eta_cutoff": (0, *SHARE),
    "xtc_probability": (0, *SHARE),
    "xtc_threshold": (0.1, *SHARE),
    "dry_multiplier": (0, *NOT_NEGATIVE),
    "dry_base": (1.75, [1, 100], [UNDER_ONE]),
}
INTEGERS = {
    "top_k": (0, *COUNT),
    "seed": (None, [-(2**63), -1, 0, 2**63 - 1], [-(2**63) - 1, 2**63]),
    "mirostat": (0, [0, 2], [-1, 3]),
    "min_keep": (1, *COUNT),
    "penalty_window": (0, *COUNT),
    "dry_allowed_length": (2, *POSITIVE),
    "dry_penalty_last_n": (0, *COUNT),
    "no_repeat_ngram_size": (0, *COUNT),
    "max_output_tokens": (None, *POSITIVE),
    "min_output_tokens": (0, *COUNT),
    "reasoning_budget_tokens": (None, *COUNT),
    "n": (1, *POSITIVE),
    "logprobs": (None, [0, 20], [-1, 21]),
    "trace": (0, [0, 100], [-1, 101]),
}
OTHERS = {
    "penalize_prompt": (True, *FLAG),
    "count_prompt": (False, *FLAG),
    "penalize_newline": (True, *FLAG),
    "token_healing": (False, *FLAG),
    "include_stop": (False, *FLAG),
    "stop_at_suffix": (False, *FLAG),
    "ignore_eos": (False, *FLAG),
    "skip_special_tokens": (True, *FLAG),
    "protected_tokens": ((), *IDS),
    "banned_tokens": ((), *IDS),
    "stop_token_ids": ((), *IDS),
    "allowed_tokens": (None, [[0]], [[], *IDS[1]]),
    "stop": ((), *TEXTS),
    "banned_phrases": ((), *TEXTS),
    "order": ((), [[], ["top_p", "infill", "bias"]], ["top_p", [1]]),
    "dry_sequence_breakers": (("\n", ":", '"', "*"), [[], ["a", [1, 2]]], ["a", [""], [[]], [1], [[-1]]]),
    "logit_bias": ({}, [{}, {0: -1e30, 7: 2.5}], [[[1, 2]], {1: True}, {1: "2"}, {1: None}]),
    "logprobs_mode": ("raw", ["raw", "processed"], ["RAW", 1, ["raw"]]),
    "json_schema": (None, [{}, {"enum": [1, None]}], [[], 5, "[]", "{"]),
    "template_date": (None, ["2025-01-31", "2025-01-31T14:30", "2025-01-31 14:30:05Z"], ["", "today", 20250131]),
    "regex": (None, *TEXT),
    "grammar": (None, *TEXT),
    "choice": (None, [["", "a"]], [[], "a", [1]]),
}
TABLE = NUMBERS | INTEGERS | OTHERS


def refusal(**values):
    with pytest.raises(KnobError) as caught:
        Knobs(**values)
    assert [fault.key for fault in caught.value.faults] == list(values)
    return str(caught.value)


def test_the_table_covers_every_knob():
    assert set(TABLE) == set(KNOBS)


@pytest.mark.parametrize("name", TABLE)
def test_default_and_boundaries_hold_in_the_check_and_in_the_schema(name):
    default, good, bad = TABLE[name]
    schema = jsonschema.Draft202012Validator(KNOBS[name].json_schema())
    assert getattr(Knobs(), name) == getattr(Knobs(**{name: None}), name) == default
    for key in (name, f"talker_{name}"):
        for value in good:
            assert Knobs(**{key: value}).to_dict() == {key: value}
            assert schema.is_valid(value)
        for value in bad:
            assert KNOBS[name].rule.text in refusal(**{key: value})
            assert not schema.is_valid(value)


@pytest.mark.parametrize("name", NUMBERS | INTEGERS)
def test_numbers_are_strict(name):
    value = TABLE[name][1][-1]
    for wrong in (str(value), True, False, [value], math.nan, math.inf, -math.inf, 10**5000, -(10**5000), 1j):
        refusal(**{name: wrong})
    if name in INTEGERS:
        refusal(**{name: 1.0})
    else:
        assert type(getattr(Knobs(**{name: value}), name)) is float


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"top_p": 0}, "top_p=0: must be a number in (0, 1]; for the best token alone, use temperature 0"),
        ({"repeat_penalty": 0.0}, "repeat_penalty=0.0: must be a number > 0; 1 turns it off"),
        ({"banned_tokens": [*range(500), -3]}, "(-3 is not a token id)"),
        ({"logit_bias": {"5": 1, 5: 2}}, "an id appears twice"),
        ({"logit_bias": {"5": 1, "05": 2}}, "an id appears twice"),
        ({"logit_bias": {"cat": 1}}, "'cat' is not a token id"),
        ({"logit_bias": {"-1": 1}}, "'-1' is not a token id"),
        ({"logit_bias": {"٥": 1}}, "is not a token id"),
        ({"logit_bias": {True: 1}}, "True is not a token id"),
        ({"logit_bias": {1: -math.inf}}, "-inf is not a finite number"),
        ({"order": ["top_p", "top_p"]}, "'top_p' appears twice"),
        ({"order": ["topp"]}, "'topp' is not one of bias, repetition"),
        ({"stop": "\ud83d"}, "half of a surrogate pair"),
        ({"stop": b"a"}, "must be a string or a list"),
        ({"json_schema": {"const": "\ud83d"}}, "half of a surrogate pair"),
        ({"json_schema": {"const": math.nan}}, "not JSON compliant"),
        ({"json_schema": {"const": object()}}, "not JSON serializable"),
    ],
)
def test_a_refusal_says_why(values, words):
    assert words in refusal(**values)


def test_python_and_numpy_values_become_plain_ones():
    word = enum.StrEnum("Word", ["raw"]).raw
    knobs = Knobs(
        temperature=np.float32(0.5),
        min_p=-0.0,
        top_k=np.int64(3),
        ignore_eos=np.True_,
        banned_tokens=np.arange(2),
        protected_tokens=range(2),
        stop_token_ids=(np.int32(4),),
        logit_bias={np.int64(1): np.float16(2), "3": 4},
        stop={"b", "a"},
        banned_phrases=word,
        logprobs_mode=word,
    )
    assert repr(knobs) == (
        "Knobs(temperature=0.5, min_p=0.0, top_k=3, ignore_eos=True, banned_tokens=[0, 1], protected_tokens=[0, 1], "
        "stop_token_ids=[4], logit_bias={1: 2.0, 3: 4.0}, stop=['a', 'b'], banned_phrases=['raw'], logprobs_mode='raw')"
    )
    refusal(top_k=np.float64(3), temperature=np.True_)


def test_a_schema_may_be_text_or_a_model():
    model = pydantic.create_model("Pet", name=(str, ...))
    schema = model.model_json_schema()
    assert Knobs(json_schema=model) == Knobs(json_schema=json.dumps(schema)) == Knobs(json_schema=schema)


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"items": value}
    return value


def test_deep_values_are_refused_before_anything_can_overflow():
    assert Knobs(json_schema=nested(100)).to_dict() == {"json_schema": nested(100)}
    circle = []
    circle.append(circle)
    for schema in (nested(101), nested(50_000), '{"a":' * 50_000, {"enum": circle}):
        assert "nested too deeply" in refusal(json_schema=schema)
    assert "nested too deeply" in refusal(stop=circle)


def test_huge_values_make_short_messages():
    huge = {"top_k": "x" * 10**6, "stop": [""] * 10**5, "order": ["x" * 10**6], "k" * 10**6: 1, "n": [10**5000]}
    assert len(refusal(**huge)) < 1000
