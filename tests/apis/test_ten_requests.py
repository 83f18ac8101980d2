"""Requests that mean different things to different servers. Each dialect gives its own API's meaning, less its bugs."""

import numpy as np
import pytest

import trimtab
from tests.apis.wire import ASK
from trimtab import KnobError
from trimtab.apis.registry import DIALECTS
from trimtab.sampling.reference import ReferenceSampler

LOGITS = np.log([0.5, 0.2, 0.15, 0.1, 0.05])
# What makes a dialect sample with nothing on but what a test sets.
NEUTRAL = {
    "llamacpp": {"temperature": 1, "top_p": 1, "min_p": 0},
    "ollama": {"temperature": 1, "top_p": 1},
    "transformers": {"do_sample": True},
}


def knobs_of(dialect, body):
    asked = DIALECTS[dialect].read(body)
    return asked.knobs.over(asked.defaults)


def kept(dialect, **fields):
    sampler = ReferenceSampler(knobs_of(dialect, NEUTRAL.get(dialect, {}) | fields), 5)
    return np.count_nonzero(sampler.probabilities(LOGITS))


def logit_after(dialect, prompt=(), output=(), **fields):
    """What becomes of token 0's logit of 4."""
    sampler = ReferenceSampler(knobs_of(dialect, NEUTRAL.get(dialect, {}) | {"top_k": 2} | fields), 2, prompt)
    sampler.output = list(output)
    first, second = sampler.probabilities([4.0, 0.0])
    return round(np.log(first / second), 6)


def test_a_neutral_presence_penalty_stays_neutral_on_tgis_chat():
    assert knobs_of("tgi", {"messages": ASK, "presence_penalty": 0}).steps == ()
    assert "presence_penalty" not in trimtab.translate({"messages": ASK, "presence_penalty": 0}, "openai", "tgi").body


def test_no_parameters_at_all():
    def settings(dialect):
        knobs = knobs_of(dialect, {})
        return knobs.temperature, knobs.top_k, knobs.top_p, knobs.min_p

    assert (settings("llamacpp"), settings("ollama")) == ((0.8, 40, 0.95, 0.05), (0.8, 40, 0.9, 0))
    assert settings("openai") == settings("vllm") == settings("sglang") == (1, 0, 1, 0)
    assert settings("tgi")[0] == settings("transformers")[0] == 0


def test_temperature_before_or_after_top_p():
    counts = {"vllm": 2, "sglang": 2, "tgi": 2, "transformers": 2, "llamacpp": 3, "ollama": 3}
    assert {name: kept(name, temperature=0.5, top_p=0.8) for name in counts} == counts


@pytest.mark.parametrize("dialect", DIALECTS)
def test_top_p_never_undoes_greedy(dialect):
    assert kept(dialect, temperature=0, top_p=0.9) == 1
    assert "top_p" not in trimtab.translate({"messages": ASK, "temperature": 0, "top_p": 0.9}, "vllm", "tgi").body


def test_what_the_repetition_penalty_sees():
    recent, old = [0], [0] + [1] * 64
    seen = {
        "vllm": (2, 2),
        "tgi": (2, 2),
        "transformers": (2, 2),
        "sglang": (4, 4),
        "llamacpp": (2, 4),
        "ollama": (2, 4),
    }
    assert {name: tuple(logit_after(name, p, repetition_penalty=2) for p in (recent, old)) for name in seen} == seen


def test_what_the_frequency_penalty_counts_and_when():
    counted = {"vllm": 3, "sglang": 3, "llamacpp": 2}
    assert {name: logit_after(name, [0], [0], frequency_penalty=1) for name in counted} == counted
    both = {"output": [0], "frequency_penalty": 1, "repetition_penalty": 2}
    assert (logit_after("vllm", **both), logit_after("sglang", **both)) == (1, 1.5)
    biased = {"output": [0], "logit_bias": {"0": 2}, "repetition_penalty": 2}
    assert (logit_after("vllm", **biased), logit_after("sglang", **biased)) == (3, 4)


def test_two_filters_together():
    counts = {"vllm": (2, 2), "transformers": (2, 3), "llamacpp": (2, 3), "sglang": (3, 3)}
    assert {name: (kept(name, top_k=3, top_p=0.8), kept(name, min_p=0.25, top_p=0.8)) for name in counts} == counts


def test_off_has_no_portable_spelling():
    off = {"top_k": -1, "top_p": 1, "seed": -1}
    assert trimtab.translate(off, "vllm", "tgi").body == {"parameters": {"do_sample": True, "temperature": 1}}
    assert trimtab.translate({"top_k": 0}, "vllm", "sglang").body["sampling_params"]["top_k"] == -1
    assert trimtab.translate({"top_k": -1}, "sglang", "transformers").body["top_k"] == 0
    assert [knobs_of(name, {"seed": -1}).seed for name in ("vllm", "llamacpp", "ollama", "sglang")] == [None] * 3 + [-1]
    assert kept("tgi", top_p=1, do_sample=True) == 5
    with pytest.raises(KnobError, match="top_k=0"):
        knobs_of("sglang", {"top_k": 0})


def test_where_the_output_ends():
    def lost(target, **fields):
        return {loss.knob for loss in trimtab.translate(fields, "vllm", target).losses}

    assert trimtab.translate({"max_completion_tokens": 7}, "openai", "ollama").body["options"]["num_predict"] == 7
    assert (knobs_of("tgi", {}).include_stop, lost("tgi", stop="a")) == (True, {"stop", "include_stop"})
    assert (lost("llamacpp", ignore_eos=True), lost("sglang", ignore_eos=True)) == ({"ignore_eos"}, set())
    assert lost("sglang", ignore_eos=True, stop_token_ids=[1]) == {"ignore_eos"}


def test_logprobs_compare_only_while_every_knob_is_neutral():
    def differ(**fields):
        body = {"logprobs": True, **fields}
        return {name for name in ("llamacpp", "sglang", "tgi") if trimtab.translate(body, "vllm", name).losses}

    assert (differ(), differ(top_k=5), differ(temperature=0.5)) == (set(), {"tgi"}, {"sglang", "tgi"})
