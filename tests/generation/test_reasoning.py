import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.scripted import CHATML, CONTROLS, THINKING_CHATML, small_tokenizer
from trimtab import KnobError, Knobs, RequestError, TrimtabWarning

TOKENIZERS = {
    "words": small_tokenizer(),
    "controls": small_tokenizer((), (*CONTROLS, "<think>", "</think>")),
    "spelt": small_tokenizer(()),
}


def think_then_answer(text):
    return "\n\nYes sir" if "</think>" in text else "<think>\nLet me see</think>"


@pytest.fixture(params=TOKENIZERS)
def thinker(request, scripted):
    return scripted(think_then_answer, chat_template=THINKING_CHATML, tokenizer=TOKENIZERS[request.param])


@pytest.fixture
def plain_thinker(scripted):
    """Each marker is one token, and so is each other character."""
    return scripted(think_then_answer, chat_template=THINKING_CHATML, tokenizer=TOKENIZERS["controls"])


@pytest.mark.parametrize("more", [{}, {"logprobs": 1}, {"stop": "me", "stop_token_ids": [ord("L")]}])
def test_reasoning_comes_apart_from_the_answer(thinker, more):
    result = thinker.chat(HI, Knobs(**more))
    assert (result.reasoning, result.text, result.finish_reason) == ("Let me see", "Yes sir", "stop")
    assert b"".join(token.bytes for token in result.tokens) == b"<think>\nLet me see</think>\n\nYes sir"
    reasoning = thinker.tokenizer.encode("<think>\nLet me see</think>", parse_special=True)
    assert result.choices[0].finish.reasoning_tokens == len(reasoning)


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (4, "Let"), (99, "Let me see")])
@pytest.mark.parametrize("knob", [{}, {"logprobs": 0}, {"banned_phrases": "Let us"}])
def test_a_budget_closes_the_reasoning(thinker, budget, reasoning, knob):
    result = thinker.chat(HI, Knobs(reasoning_budget_tokens=budget, **knob))
    assert (result.reasoning, result.text) == (reasoning, "Yes sir")


@pytest.mark.parametrize(
    ("limits", "reasoning", "text"),
    [
        ({"max_tokens": 1}, "", ""),
        ({"max_tokens": 5}, "Let", ""),
        ({"max_tokens": 18}, "Let me see", "Yes"),
        ({"max_tokens": 9, "reasoning_budget_tokens": 4}, "Let", "Y"),
        ({"answer_max_tokens": 5}, "Let me see", "Yes"),
        ({"max_tokens": 4, "answer_max_tokens": 7}, "Let", "Yes s"),
        ({"max_tokens": 3, "reasoning_max_tokens": 7}, "Let me", "Y"),
    ],
)
def test_a_limit_is_for_both_stages_until_one_has_its_own(plain_thinker, limits, reasoning, text):
    result = plain_thinker.chat(HI, Knobs(**limits))
    assert (result.reasoning, result.text, result.finish_reason) == (reasoning, text, "length")


def test_a_budget_closes_on_a_new_line_where_the_template_does(scripted):
    model = scripted(think_then_answer, chat_template=CHATML + "{# '\\n</think>' #}")
    result = model.chat(HI, Knobs(reasoning_budget_tokens=4))
    assert (result.reasoning, result.text) == ("Let\n", "Yes sir")
    assert "Let\n</think>" in model.engine.text_in()


def test_the_minimum_is_for_the_answer(plain_thinker):
    finish = plain_thinker.chat(HI, Knobs(min_tokens=12, answer_logit_bias={258: 90})).choices[0].finish
    assert finish.tokens - finish.reasoning_tokens == 13


def test_each_stage_has_its_own_knobs(scripted):
    model = scripted(chat_template=CHATML, reasoning_markers=("<think>", "</think>"))
    model.engine.logits = lambda tokens: np.bincount([*b"aab"], minlength=len(model.tokenizer))
    knobs = Knobs(allowed_tokens=[*b"ab"], reasoning_temperature=1, answer_temperature=0, seed=1)
    result = model.chat(HI, knobs.replace(reasoning_max_tokens=30, answer_max_tokens=30))
    assert (set(result.reasoning), result.text) == ({"a", "b"}, "a" * 30)
    assert "assistant\n<think>" in model.engine.text_in()


def test_a_constraint_is_for_the_answer_only(thinker):
    result = thinker.chat(HI, Knobs(choice=["No, thanks"], logprobs=0))
    assert (result.reasoning, result.text) == ("Let me see", "No, thanks")
    assert "</think>\n\nNo" in thinker.engine.text_in()  # The model has had its blank line.


def test_a_constrained_reply_answers_where_it_would_have_ended(thinker):
    thinker.engine.reply = "<think>Done"
    assert thinker.chat(HI).text == ""
    result = thinker.chat(HI, Knobs(choice=["No"]))
    assert (result.reasoning, result.text, result.finish_reason) == ("Done", "No", "stop")


def test_text_that_shares_a_token_with_the_marker_cannot_break_a_constraint(scripted):
    model = scripted(["<think>", "a</think", ">!"], chat_template=THINKING_CHATML, tokenizer=small_tokenizer([">!"]))
    assert model.chat(HI).text == "!"
    assert model.chat(HI, Knobs(choice=["No"])).text == "No"


def test_a_model_may_skip_reasoning_or_be_kept_from_it(plain_thinker):
    banned = plain_thinker.chat(HI, Knobs(banned_tokens=[plain_thinker.tokenizer.find("<think>")], max_tokens=3))
    assert banned.choices[0].finish.reasoning_tokens == 0
    plain_thinker.engine.reply = "Yes"
    assert (plain_thinker.chat(HI).reasoning, plain_thinker.chat(HI).text) == ("", "Yes")


@pytest.mark.parametrize(
    ("ending", "reasoning", "text"), [("<think>\n", "a", "b"), ("<think></think>\n", "", "a</think>b")]
)
def test_the_template_may_open_or_close_the_reasoning(scripted, ending, reasoning, text):
    result = scripted("a</think>b", chat_template=CHATML + ending).chat(HI)
    assert (result.reasoning, result.text) == (reasoning, text)


def test_stages_that_cannot_be_honoured_are_named(scripted, plain_thinker):
    for key in ("reasoning_temperature", "reasoning_budget_tokens"):
        with pytest.raises(KnobError, match=key):
            scripted().chat(HI, Knobs(**{key: 1}))
    with pytest.raises(KnobError, match="its stages are reasoning, answer"):
        plain_thinker.chat(HI, Knobs(talker_temperature=1))
    for key, value in {"answer_n": 2, "reasoning_regex": "a", "reasoning_ignore_eos": True}.items():
        with pytest.raises(KnobError, match=key):
            plain_thinker.chat(HI, Knobs(**{key: value}))
    with pytest.warns(TrimtabWarning, match="only a chat"):
        plain_thinker.complete(">", Knobs(reasoning_temperature=1))
    with pytest.raises(RequestError, match="reasoning_markers"):
        scripted(reasoning_markers=("<think>", ""))


def test_a_budget_on_raw_text_is_warned_of(scripted):
    with pytest.warns(TrimtabWarning, match="only a chat"):
        scripted(chat_template=THINKING_CHATML).complete(">", Knobs(reasoning_budget_tokens=5))


def test_a_missing_stage_and_a_missing_token_are_named_together(scripted):
    with pytest.raises(KnobError) as caught:
        scripted().complete(">", Knobs(talker_top_k=3, banned_tokens=[99999]))
    assert [fault.key for fault in caught.value.faults] == ["talker_top_k", "banned_tokens"]
