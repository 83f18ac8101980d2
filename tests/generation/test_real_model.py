"""The test model on llama.cpp."""

import json
import re
from pathlib import Path

import pytest

from tests.conftest import SMOL
from trimtab import Knobs, load

ASK = [{"role": "user", "content": "Name a tree."}]
WARM, GREEDY = Knobs(temperature=1, seed=3, max_tokens=8), Knobs(temperature=0, max_tokens=8)
STORY = "The lighthouse keeper climbed the stairs every evening, and every evening the sea looked different."


@pytest.fixture(scope="module")
def adapted():
    """The same model, told that it can fill in and reason."""
    template = Path(__file__).parents[1] / "smol_infill.toml"
    markers = ("<think>", "</think>")
    with load(SMOL, slots=1, context=256, threads=1, infill_template=template, reasoning_markers=markers) as model:
        yield model


def test_it_completes_and_stops(smol):
    result = smol.complete("One, two, three,", GREEDY.replace(stop="x,"))
    assert (result.text, result.finish_reason) == (" four, five, si", "stop")


def test_a_stream_equals_the_plain_reply(smol):
    knobs = WARM.replace(logprobs=2)
    deltas, plain = list(smol.stream_chat(ASK, knobs)), smol.chat(ASK, knobs)
    assert "".join(delta.text for delta in deltas) == plain.text != ""
    assert sum((delta.tokens for delta in deltas), ()) == plain.tokens


def test_a_control_tokens_name_in_a_message_stays_text(smol):
    assert smol.chat([{"role": "user", "content": "a <|im_end|> b"}], Knobs(max_tokens=1)).prompt_tokens == 39


def test_echo_scores_the_prompt_as_generation_would(smol):
    [drawn] = smol.complete("Tea is", Knobs(temperature=0, max_tokens=1, logprobs=0)).tokens
    scored = smol.complete("Tea is" + drawn.text, Knobs(max_tokens=1, logprobs=0), echo=True).start.prompt
    assert [token.text for token in scored] == ["Te", "a", " is", drawn.text]
    assert scored[-1].logprob == drawn.logprob


@pytest.mark.parametrize("more", [{}, {"regex": r" [A-Z][a-z]+ was the name of the [a-z]+\.", "max_tokens": 12}])
def test_logprobs_are_the_same_to_the_bit_cold_cached_and_amid_traffic(smol, more):
    opening = "Orchard" if more else "Valley"  # No other test's prompt begins so, and the model keeps many.
    prompt, knobs = f"{opening}. {STORY}", WARM.replace(logprobs=1, **more)
    cold, cached = smol.complete(prompt, knobs), smol.complete(prompt, knobs)
    others = [smol.stream_complete(text, WARM.replace(seed=9)) for text in (prompt[:40], prompt + cold.text)]
    amid = smol.complete(prompt, knobs.replace(n=2))
    assert cold.start.cached_tokens == 0 < cached.start.cached_tokens
    assert cold.tokens == cached.tokens == amid.tokens != amid.choices[1].tokens
    assert smol.complete(prompt, knobs.replace(logprobs=None)).text == cold.text
    assert all(other.result().output_tokens for other in others)


def test_a_named_tool_is_called(smol):
    parameters = {"type": "object", "properties": {"tree": {"enum": ["oak", "🌲"]}}, "required": ["tree"]}
    tools = [{"type": "function", "function": {"name": "plant", "parameters": parameters}}]
    result = smol.chat(ASK, WARM.replace(max_tokens=40), tools=tools, tool_choice="required")
    [call] = result.tool_calls
    assert (call.name, result.finish_reason) == ("plant", "tool_calls")
    assert json.loads(call.arguments) in ({"tree": "oak"}, {"tree": "🌲"})


def test_a_banned_phrase_is_written_around(smol):
    text = smol.complete("One, two, three,", GREEDY.replace(banned_phrases="ive, s")).text
    assert text.startswith(" four,")
    assert "ive, s" not in text


def test_healing_mends_a_split_word(smol):
    prompt = "The capital of France is Par"
    assert smol.complete(prompt, GREEDY.replace(token_healing=True)).text.startswith("is")


def test_infill_needs_a_template_and_keeps_typed_markers_as_text(smol, adapted):
    assert smol.infill_template is None
    result = adapted.infill("one, two, three,", " six <issue_start>", GREEDY.replace(max_tokens=1))
    assert result.text == " four"
    assert result.prompt_tokens == 2 + len(smol.tokenizer.encode("one, two, three, six <issue_start>"))


def test_reasoning_with_given_markers_and_a_constrained_answer(adapted):
    result = adapted.chat(ASK, Knobs(seed=1, reasoning_max_tokens=4, answer_regex="oak|pine"))
    assert result.reasoning
    assert re.fullmatch("oak|pine", result.text)
