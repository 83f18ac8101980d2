"""Knobs that come again are not read or written again, and that must never show."""

import pytest

from tests.apis.wire import ASK
from trimtab import KnobError, Knobs, translate
from trimtab.apis.registry import DIALECTS


def read(stages=(), **fields):
    return DIALECTS["openai"].read({"messages": ASK, **fields}, stages)


def test_values_that_python_calls_equal_are_each_checked():
    assert read(top_k=1).knobs == read(top_k=1).knobs == Knobs(top_k=1)
    with pytest.raises(KnobError, match="top_k=True"):
        read(top_k=True)


def test_a_warning_comes_each_time_and_only_with_its_cause():
    continued = [*ASK, {"role": "assistant", "content": "Oak"}]
    assert [len(read(top_k=2, messages=messages).warnings) for messages in (ASK, continued, ASK, continued)] == [
        0,
        1,
    ] * 2
    assert read(colour=1).warnings == read(colour=1).warnings == ("the unknown field 'colour' was ignored",)


def test_each_model_has_its_own_stages():
    assert read(("answer",), answer_seed=1).knobs.stages == ("answer",)
    assert read((), answer_seed=1).knobs.stages == ()


def test_each_translation_has_its_own_seed_and_its_own_body():
    def options(**fields):
        return translate({"prompt": "a", "stop": ["x"], **fields}, "openai", "ollama").body["options"]

    options(seed=1)["stop"].append("y")
    assert (options(seed=2)["seed"], options(seed=2)["stop"], "seed" in options()) == (2, ["x"], False)
