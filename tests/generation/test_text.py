"""Stops, limits, characters and logprobs, over exact token sequences."""

import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.scripted import small_tokenizer
from trimtab import Knobs, RequestError
from trimtab.core.request import Request
from trimtab.local.stream import Stream

END, START, WORLD = 258, 257, 261


def run(model, request):
    return Stream(model.planner.plan(request), lambda job: model.worker.submit([job])).result()


@pytest.mark.parametrize(
    ("knobs", "text", "cause", "count"),
    [
        ({}, "Hello there world", "end_token", 4),
        ({"max_tokens": 2}, "Hello there", "length", 2),
        ({"stop": "o th"}, "Hell", "stop_string", 2),
        ({"stop": "o th", "include_stop": True}, "Hello th", "stop_string", 2),
        ({"stop": ["Hello there w", "the"]}, "Hello ", "stop_string", 2),
        ({"stop": ["here", "o there"]}, "Hell", "stop_string", 2),
        ({"stop": "world!"}, "Hello there world", "end_token", 4),
        ({"stop": "there we", "max_tokens": 2}, "Hello there", "length", 2),
        ({"stop": "l", "min_tokens": 2}, "Hello there wor", "stop_string", 3),
        ({"stop_token_ids": [WORLD]}, "Hello there", "stop_token", 3),
        ({"stop_token_ids": [WORLD], "include_stop": True}, "Hello there world", "stop_token", 3),
        ({"ignore_eos": True, "max_tokens": 5}, "Hello there worldHello", "length", 5),
        ({"ignore_eos": True, "stop": "dH"}, "Hello there worl", "stop_string", 5),
        (
            {"ignore_eos": True, "max_tokens": 4, "skip_special_tokens": False},
            "Hello there world<|im_end|>",
            "length",
            4,
        ),
    ],
)
def test_how_a_text_ends(scripted, knobs, text, cause, count):
    stream = scripted("Hello there world").stream_complete(">", Knobs(**knobs))
    assert "".join(delta.text for delta in stream) == text
    [choice] = stream.result().choices
    assert (choice.text, choice.finish.cause, choice.finish.tokens) == (text, cause, count)
    assert choice.finish_reason == ("length" if cause == "length" else "stop")


@pytest.mark.parametrize("more", [{}, {"stop_token_ids": [END], "ignore_eos": True}, {"token_healing": True}])
def test_the_minimum_postpones_the_end_exactly(scripted, more):
    model = scripted()
    model.engine.logits = lambda tokens: np.bincount([END] * 3 + [*b"Helo"] * 2, minlength=len(model.tokenizer)) * 50
    # Healing takes back the one token "Hello", which is rewritten in five.
    result = model.complete(">Hello", Knobs(min_tokens=3, banned_tokens=[] if not more else [WORLD], **more))
    assert (len(result.text), result.output_tokens, result.finish_reason) == (3, 4, "stop")


def test_control_tokens_are_skipped_unless_asked_for(scripted):
    model = scripted("a<|im_start|>b")
    assert model.complete(">").text == "ab"
    assert [token.id for token in model.complete(">").tokens] == [97, START, 98]
    assert model.complete(">", Knobs(skip_special_tokens=False)).text == "a<|im_start|>b"


def test_no_character_is_split_and_tokens_keep_their_own_bytes(scripted):
    deltas = list(scripted("a🦊語").stream_complete(">", Knobs(logprobs=0)))
    assert [delta.text for delta in deltas] == ["a", "🦊", "語"]
    assert [b"".join(token.bytes for token in delta.tokens).decode() for delta in deltas] == ["a", "🦊", "語"]


def test_broken_characters_are_replaced(scripted):
    assert scripted("a🦊").complete(">", Knobs(max_tokens=3)).text == "a\ufffd"
    assert scripted([0xF0, "b"]).complete(">").text == "\ufffdb"


def test_a_limit_past_the_context_is_cut_and_a_prompt_past_it_is_refused(scripted):
    model = scripted(None, context=16)
    result = model.complete("x" * 10, Knobs(max_tokens=100))
    assert (result.output_tokens, result.finish_reason) == (6, "length")
    for prompt in ("x" * 16, "x" * 10**6, [1] * 16):
        with pytest.raises(RequestError, match="context of 16") as caught:
            model.complete(prompt)
        assert caught.value.code == "context_length_exceeded"
    assert run(model, Request("x" * 16, evaluate_only=True)).prompt_tokens == 16


@pytest.mark.parametrize("prompt", [[], [-1], [10**5000], [True], [1.0], b"bytes", None, ["a", 1], "\ud800"], ids=type)
def test_bad_prompts_are_refused(scripted, prompt):
    with pytest.raises(RequestError):
        scripted().complete(prompt)


def test_raw_prompts_may_carry_control_tokens_and_get_one_bos(scripted):
    model = scripted(tokenizer=small_tokenizer(bos="<|im_start|>"))

    def ids(prompt):
        return [token.id for token in model.complete(prompt, echo=True).start.prompt]

    assert ids("a<|im_end|>") == ids("<|im_start|>a<|im_end|>") == [START, 97, END]
    assert ids("") == [START]
    assert ids(np.array([97])) == [97]


def test_an_empty_prompt_starts_a_document(scripted):
    assert scripted().complete("").text == "Hello there"


def test_logprobs_are_raw_unless_processed(scripted):
    model = scripted()
    row = np.log(np.arange(1.0, len(model.tokenizer) + 1))
    model.engine.logits = lambda tokens: row
    knobs, last = Knobs(top_k=2, logprobs=3, max_tokens=1), len(row) - 1
    [raw] = model.complete(">", knobs).tokens
    assert [token.id for token in raw.top] == [last, last - 1, last - 2]
    assert raw.logprob == pytest.approx(row[raw.id] - np.log(np.exp(row).sum()), abs=1e-5)
    [processed] = model.complete(">", knobs.replace(logprobs_mode="processed")).tokens
    assert sum(np.exp(token.logprob) for token in processed.top) == pytest.approx(1, abs=1e-5)


def test_echo_scores_the_prompt_across_chunks_even_when_it_is_cached(scripted):
    model, knobs = scripted("abcdefghij", chunk=4), Knobs(logprobs=1, max_tokens=1)
    model.complete(">abcdXabc", knobs)
    first, *rest = model.complete(">abcdXabc", knobs, echo=True).start.prompt
    assert (first.text, first.logprob) == (">", None)
    assert [token.text for token in rest if token.logprob < -1] == ["X"]
    assert "".join(token.top[0].text for token in rest) == "abcdeabc"


def test_a_trace_names_its_candidates(scripted):
    token = scripted().complete(">", Knobs(trace=3, top_k=1)).tokens[0]
    assert [candidate.id for candidate in token.candidates] == list(token.trace.tokens)
    assert token.trace.cut_by(token.candidates[1].id) == "top_k"


def test_indentation_and_time_end_an_editors_completion(scripted):
    model = scripted("a\n\n  b\n c")
    [choice] = run(model, Request(">", min_indent=2)).choices
    assert (choice.text, choice.finish.cause) == ("a\n\n  b\n ", "indent")
    [choice] = run(model, Request(">", time_limit=0)).choices
    assert (choice.text, choice.finish.cause) == ("a\n\n", "time")


def test_precedence_is_request_preset_model_dialect(scripted):
    model = scripted(preset=Knobs(top_k=2, top_p=0.2), generation_config={"top_k": 3, "top_p": 0.3, "min_p": 0.3})
    dialect = Knobs(top_k=4, top_p=0.4, min_p=0.4, top_a=0.4)
    knobs = run(model, Request(">", Knobs(top_k=1), dialect)).start.knobs
    assert (knobs.top_k, knobs.top_p, knobs.min_p, knobs.top_a) == (1, 0.2, 0.3, 0.4)


@pytest.mark.parametrize(
    ("prompt", "reply", "text", "count"),
    [(">Hel", "Hello there", "lo there", 3), (">a the", " there!", "re!", 3), (">a語", "語b", "b", 2)],
)
def test_healing_rewrites_the_end_of_the_prompt_and_hides_it(scripted, prompt, reply, text, count):
    result = scripted(reply).complete(prompt, Knobs(token_healing=True, stop=["Hel", "a the"]), echo=True)
    assert (result.text, result.output_tokens, result.start.prompt_text) == (text, count, prompt)


def test_healing_goes_with_a_constraint_and_a_continued_message(scripted):
    model, knobs = scripted("Hello there"), Knobs(token_healing=True)
    assert model.complete(">Hel", knobs.replace(regex="lo")).tokens[0].text == "Hello"
    assert model.chat([*HI, {"role": "assistant", "content": "Hel"}], knobs, continue_final=True).text == "lo there"
    with pytest.raises(RequestError, match="token_healing"):
        model.complete(">Hel", knobs.replace(logprobs=0), echo=True)


def test_a_presets_healing_yields_to_a_request_that_it_cannot_go_with(scripted):
    model = scripted("Hello there", preset=Knobs(token_healing=True))
    assert model.complete(">Hel").tokens[0].text == "Hello"
    assert model.complete(">Hel", Knobs(logprobs=0), echo=True).tokens[0].text == "l"
