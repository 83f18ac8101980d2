import numpy as np
import pytest

from trimtab import Knobs
from trimtab.apis.settings import read_settings, settings_of
from trimtab.apis.settings.explanation import explain
from trimtab.knobs import KNOBS
from trimtab.sampling.reference import ReferenceSampler


def sources(report, *keys):
    return [(report["knobs"][key]["value"], report["knobs"][key]["source"]) for key in keys]


def test_a_request_wins_over_flags_then_the_preset_then_its_apis_defaults():
    request = settings_of({"model": "m", "prompt": "a", "temperature": 0.2, "repeat_penalty": 1.1})
    report = explain(request, flags=Knobs(temperature=2, top_k=0), preset=read_settings("llamacpp"))
    assert sources(report, "temperature", "top_k", "top_p", "max_output_tokens", "top_a") == [
        (0.2, "request"),
        (0, "flags"),
        (0.95, "preset"),
        (16, "openai default"),
        (0, None),
    ]
    assert list(report["knobs"]) == list(KNOBS)
    assert report["knobs"]["repetition_penalty"]["spelt"] == "repeat_penalty"
    assert [tuple(lost.values()) for lost in report["overridden"]] == [
        ("temperature", 2, "flags"),
        ("temperature", 0.8, "preset"),
        ("top_k", 40, "preset"),
    ]


def test_flags_win_over_a_file_and_what_contradicts_them_is_shown_to_lose():
    report = explain(settings_of({"top_k": 1, "top_p": 0.5, "max_tokens": 4}), flags=Knobs(top_k=2, min_tokens=5))
    assert sources(report, "top_k", "top_p", "max_output_tokens") == [(2, "flags"), (0.5, "file"), (None, None)]
    assert [lost["knob"] for lost in report["overridden"]] == ["top_k", "max_output_tokens"]


def test_steps_come_with_their_knobs_for_each_stage():
    knobs = Knobs(regex="a", dry_multiplier=1, dry_base=2, top_k=3, seed=7, answer_temperature=0)
    report = explain(flags=knobs)
    mask, dry = (
        {"name": "mask", "knobs": {"regex": "a"}},
        {"name": "dry", "knobs": {"dry_multiplier": 1, "dry_base": 2}},
    )
    assert report["steps"] == [
        *(mask, dry),
        {"name": "top_k", "knobs": {"top_k": 3}},
        {"name": "draw", "knobs": {"seed": 7}},
    ]
    assert report["stages"] == {"answer": [mask, dry, {"name": "greedy", "knobs": {}}]}


# The knob that does nothing, the other knobs, and why.
IDLE = [
    ({"top_p": 0.5}, {"temperature": 0}, "temperature 0 takes the best token"),
    ({"temperature": 3}, {"top_k": 1}, "top_k=1 leaves only the best token"),
    ({"xtc_probability": 1}, {"min_p": 1}, "min_p=1 leaves only the best token"),
    ({"xtc_probability": 1}, {"xtc_threshold": 0.6}, "no two tokens can pass an xtc_threshold above 0.5"),
    ({"top_p": 0.1}, {"top_k": 3, "min_keep": 3}, "min_keep keeps all that top_k leaves"),
    ({"dry_base": 3}, {}, "what it tunes is off"),
]


@pytest.mark.parametrize(("idle", "others", "why"), IDLE)
def test_what_is_said_to_do_nothing_does_nothing(idle, others, why):
    assert explain(flags=Knobs(**idle, **others))["advice"] == [f"{next(iter(idle))} does nothing, since {why}"]
    logits = np.random.default_rng(0).normal(size=20)
    with_it, without = (ReferenceSampler(Knobs(**others, **more), 20).probabilities(logits) for more in (idle, {}))
    np.testing.assert_allclose(with_it, without)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"temperature": 0, "n": 2}, "n gives the same choice each time"),
        ({"temperature": 0, "sampling_seed": 2}, "sampling_seed does nothing"),
        ({"logit_bias": {1: 5, 2: 5}, "banned_tokens": [2]}, "logit_bias does nothing for [2], which cannot be drawn"),
        ({"logit_bias": {1: 5}, "protected_tokens": [1]}, "logit_bias does nothing for [1], which protected_tokens"),
        ({"stop_token_ids": [1], "allowed_tokens": [2]}, "stop_token_ids does nothing for [1]"),
        ({"stop": ["\n\n", "\n"]}, "stop never matches '\\n\\n', since '\\n' ends first"),
        ({"stop": "\\n"}, "stop holds a backslash and an n"),
        ({"stop": "}", "json_schema": {}}, "stop ends the text only where json_schema is already satisfied"),
        ({"ignore_eos": True}, "ignore_eos runs until the context is full"),
        ({"repeat_penalty": 0.9}, "repeat_penalty rewards repetition"),
        ({"no_repeat_ngram_size": 1}, "no_repeat_ngram_size lets no token appear twice"),
        ({"mirostat": 2, "top_k": 5}, "mirostat may never reach its target, since top_k"),
        ({"answer_temperature": 0, "answer_top_k": 5}, "answer_top_k does nothing"),
        ({"answer_temperature": 0, "top_k": 5}, "in the stage answer, top_k does nothing"),
        ({"min_temperature": 0.5}, "the stage min is for your own code"),
    ],
)
def test_advice(values, advice):
    (given,) = explain(flags=Knobs(**values))["advice"]
    assert given.startswith(advice)


@pytest.mark.parametrize(
    "values",
    [
        {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "seed": 1, "n": 2, "stop": ["ab", "b"]},
        {"temperature": 0, "top_p": 1, "answer_temperature": 1},
        {"temperature": 0, "top_k": 5, "answer_temperature": 1},
        {"temperature": 2, "typical_p": 0.5, "top_k": 1, "order": ["temperature", "typical"]},
        {"min_p": 1, "min_keep": 2, "temperature": 2},
    ],
)
def test_sound_settings_get_no_advice(values):
    assert explain(flags=Knobs(**values))["advice"] == []


def test_nobodys_defaults_get_advice():
    assert explain(settings_of({"prompt": "a", "temperature": 0}, "llamacpp"))["advice"] == []
    assert explain(preset=read_settings("llamacpp"))["advice"] == []


def test_a_ban_by_bias_is_shown_with_the_servers():
    request = settings_of({"prompt": "a", "logit_bias": {"5": -100}}, "openai")
    explained = explain(request, flags=Knobs(banned_tokens=[7]))
    assert (sorted(explained["knobs"]["banned_tokens"]["value"]), explained["overridden"]) == ([5, 7], [])
