"""Traces, log probabilities and counts tell of the model, whatever the loop bans, forces or draws again."""

import math
import re

import pytest

from tests.generation.conftest import HI
from tests.generation.test_formats import THINKS, recite
from tests.generation.test_schema_checks import SET, wanting
from tests.scripted import THINKING_CHATML
from tests.text.families import TOOLS

REPORTS = {"trace": 3, "logprobs": 3, "temperature": 0}


def by_model(token):
    return dict(zip(token.trace.tokens, token.trace.steps[0].probabilities, strict=True))


def assert_true_to_the_model(result, vocab_size):
    for token in result.tokens:
        assert token.trace.steps[0].kept == vocab_size
        for each in (token, *token.top):
            assert by_model(token)[each.id] == pytest.approx(math.exp(each.logprob), rel=1e-3)
        assert token.trace.cut_by(token.id) is None


def test_a_banned_phrase_is_traced_as_a_banned_token_is(smol):
    def first(**knobs):
        return smol.complete("The capital of France is", max_tokens=1, **REPORTS, **knobs).tokens[0]

    plain = first()
    [paris] = smol.tokenizer.encode(" Paris")
    phrase, token = first(banned_phrases=["Paris"]), first(banned_tokens=[paris])
    assert plain.id == paris
    assert by_model(phrase) == by_model(token) and by_model(phrase)[paris] == by_model(plain)[paris]
    assert (phrase.trace.cut_by(paris), token.trace.cut_by(paris)) == ("banned_phrases", "banned_tokens")
    assert phrase.top == plain.top


@pytest.mark.parametrize(
    ("wanted", "knobs", "step"),
    [
        ("an oak", {"banned_phrases": "oak"}, "banned_phrases"),
        ('["oak", "oak"]', {"json_schema": SET}, "schema_checks"),
        ('["oak"]', {"json_schema": SET, "banned_phrases": "oak"}, "banned_phrases"),
        ("<think>Hm, hm", {"reasoning_budget_tokens": 2}, "forced"),
    ],
)
def test_a_trace_names_what_the_loop_did(scripted, wanted, knobs, step):
    model = wanting(scripted(chat_template=THINKING_CHATML), wanted)
    result = model.chat(HI, max_tokens=20, **REPORTS, **knobs)
    assert_true_to_the_model(result, len(model.tokenizer))
    assert step in {each.name for token in result.tokens for each in token.trace.steps}


def test_the_end_token_that_a_healed_prompt_holds_back_keeps_its_probability(scripted):
    model = scripted("Say the")
    result = model.complete("Say the", token_healing=True, min_tokens=1, max_tokens=1, **REPORTS)
    assert_true_to_the_model(result, len(model.tokenizer))
    assert result.tokens[0].trace.cut_by(model.tokenizer.end_tokens[-1]) == "min_output_tokens"


@pytest.mark.parametrize(
    ("reply", "reasoning"),
    [
        ("\n<think>Hm</think>Yes", "\n<think>Hm</think>"),
        ("<think>Hm{call}", "<think>Hm"),
        ('{{"name": "time", "arguments": {{}}}}<think>Hm</think>', "<think>Hm</think>"),
    ],
)
def test_reasoning_tokens_are_those_of_the_reasoning_and_its_markers(family, reply, reasoning):
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    result = recite(family("hermes", "spelt", THINKS), reply.format(call=call), tools=TOOLS)
    assert (result.reasoning, result.choices[0].finish.reasoning_tokens) == ("Hm", len(reasoning))


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize("ending", [{}, {"stop": ["1", "]"]}, {"stop_token_ids": list(b"1")}, {"stop_at_suffix": True}])
def test_however_a_constrained_reply_is_ended_stop_means_that_it_is_whole(scripted, ending, ignore_eos):
    model = scripted(None, infill=True)
    knobs = {"regex": r"\[[0-2]{3}\][0-2\]\n]*", "seed": 0, "n": 12, "max_tokens": 8, "ignore_eos": ignore_eos}
    bias = dict.fromkeys(model.tokenizer.end_tokens, 40) | {ord("\n"): 40}
    replies = model.infill("a", "1]\n", logit_bias=bias, **knobs, **ending).choices
    for reply in replies:
        if reply.finish_reason == "stop":
            assert re.fullmatch(knobs["regex"], reply.text)
        else:
            assert (reply.finish_reason, reply.finish.tokens) == ("length", 8)
    assert ignore_eos or "stop" in {reply.finish_reason for reply in replies}
