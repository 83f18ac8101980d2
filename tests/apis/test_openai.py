"""OpenAI's chat and completion routes, with a test for each kind of fault that users report against other servers."""

import json
import math
import re

import pytest

from tests.apis.conftest import wired
from tests.apis.wire import ASK, CALL, TOOLS, values_of
from tests.scripted import small_tokenizer
from trimtab import Knobs, translate
from trimtab.apis.settings.detection import format_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NOISY = {"temperature": 1.5, "seed": 3, "max_tokens": 12}


def choice(wire, **fields):
    return wire.reply(TEXT, {"prompt": "Say:"} | fields)["choices"][0]


def text(wire, **fields):
    return choice(wire, **fields)["text"]


def streamed(wire, **fields):
    return "".join(values_of("text", wire.events(TEXT, {"prompt": "Say:"} | fields)))


def shaped(schema):
    return {"messages": ASK, "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


@pytest.fixture
def noisy(wire):
    wire.engine.reply = None
    return wire


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("temperature", value) for value in (True, -0.1, math.nan, math.inf)],
        *[("top_k", value) for value in (0.5, 5.0, -2, -1.0)],
        *[("seed", value) for value in ("1", 2**63)],
        *[("logit_bias", value) for value in ({"-1": 1}, {"99999": 1}, {"1": 101}, [1])],
        *{"ignore_eos": 1, "top_p": 1.5, "min_p": 2, "repetition_penalty": 0, "frequency_penalty": 2.5}.items(),
        *{"n": 0, "max_tokens": 0, "stop": [""], "stream": 1, "best_of": 2, "audio": {"a": 1}}.items(),
        *{"response_format": {"type": "yaml"}, "structured_outputs": {"whitespace_pattern": " "}}.items(),
        *{"top_logprobs": 2, "logprobs": "yes", "tool_choice": "required", "messages": []}.items(),
    ],
)
def test_a_bad_field_is_refused_by_name(wire, key, value):
    assert key in wire.refusal(CHAT, {"messages": ASK, key: value})


def test_fields_that_contradict_are_refused(wire):
    assert "min_tokens=9: must not exceed max_tokens=3" in wire.refusal(TEXT, prompt="a", min_tokens=9, max_tokens=3)
    assert "regex" in wire.refusal(TEXT, prompt="a", regex="a+", json_schema={"type": "string"})
    assert "contradicts" in wire.refusal(TEXT, prompt="a", regex="a+", guided_regex="b+")
    assert "contradicts" in wire.refusal(TEXT, prompt="a", echo=True, max_tokens=0, max_new_tokens=3)


def test_the_error_has_openais_shape(wire):
    error = wire.send_json(CHAT, {"messages": [{"role": "user", "content": "x" * 600}]}).json()["error"]
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")


def test_images_are_refused(wire):
    content = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "image_url" in wire.refusal(CHAT, messages=[{"role": "user", "content": content}])


def test_harmless_fields_and_off_values_change_nothing(noisy):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "best_of": 1, "model": "scripted"}
    for more in (harmless, {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}, {"top_k": -1, "stop": []}):
        reply = noisy.reply(TEXT, prompt="Say:", **NOISY, **more)
        assert (reply["choices"][0]["text"], reply.get("warnings")) == (text(noisy, **NOISY), None)


def test_nested_unknown_fields_are_warned_of_once(wire):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a", "tone": 1}], "mood": "calm"}] * 50
    form = {"type": "text", "font": "serif"}
    reply = wire.reply(CHAT, messages=messages[:3], stream_options={"pace": 1}, response_format=form)
    paths = ["messages[].content[].tone", "messages[].mood", "response_format.font", "stream_options.pace"]
    assert sorted(re.search("'(.*)'", warning)[1] for warning in reply["warnings"]) == paths


@pytest.mark.parametrize("alias", ["max_output_tokens", "max_new_tokens", "max_completion_tokens", "max_tokens"])
def test_every_length_alias_counts(wire, alias):
    [only] = wire.reply(CHAT, messages=ASK, **{alias: 1})["choices"]
    assert (only["message"]["content"], only["finish_reason"]) == ("Hello", "length")


def test_a_completion_stops_at_16_tokens_by_default(noisy):
    assert noisy.reply(TEXT, prompt="Say:")["usage"]["completion_tokens"] == 16


def test_a_tiny_temperature_is_greedy(noisy):
    assert len({text(noisy, temperature=value) for value in (0, 1e-6, 1e-40)}) == 1


def test_a_bias_of_minus_100_bans(wire):
    hello = str(wire.tokenizer.find("Hello"))
    assert text(wire, logit_bias={hello: -100}, allowed_token_ids=[int(hello), 65], temperature=1e6) == "A" * 16


def test_stops(wire):
    wire.engine.reply = "one two three"
    assert text(wire, stop=["1", "2", "3", "4", "5", "e t"]) == streamed(wire, stop="e t") == "on"
    assert streamed(wire, stop="three four") == "one two three"
    assert text(wire, stop="e", min_tokens=4) == "one two thr"
    assert (lambda end: (end["text"], end["finish_reason"]))(choice(wire, stop_token_ids=[32])) == ("one", "stop")


def test_an_empty_stop_list_keeps_the_end_tokens(wire):
    assert choice(wire, stop=[])["finish_reason"] == "stop"


def test_seeds_are_64_bits_wide_and_minus_one_is_random(noisy):
    seeds = (0, 7, 7 + 2**32, 2**63 - 1, -2, -1, -1)
    assert len({text(noisy, **NOISY | {"seed": seed}) for seed in seeds}) == len(seeds)


def test_choices_are_numbered_through_the_prompts_and_repeat(noisy):
    body = {"prompt": ["a", [98]], "n": 2, "temperature": 1.5, "seed": 3, "stream_options": {"include_usage": True}}
    reply = noisy.reply(TEXT, body)
    *chunks, last = noisy.events(TEXT, body)
    texts = ["".join(c["text"] for k in chunks for c in k["choices"] if c["index"] == index) for index in range(4)]
    assert [each["text"] for each in reply["choices"]] == texts
    assert len(set(texts)) == 4
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 2 + 4 * 16)


def test_prompts_share_a_seed_only_if_one_is_given(noisy):
    choices = noisy.reply(TEXT, prompt=["Say:"] * 3)["choices"]
    assert len({each["text"] for each in choices}) == 3
    assert [text(noisy, seed=each["seed"]) for each in choices] == values_of("text", choices)
    assert values_of("text", noisy.reply(TEXT, prompt=["Say:"] * 2, seed=5)) == [text(noisy, seed=5)] * 2


def test_logprobs_are_raw_and_zero_is_not_off(noisy):
    def best(**knobs):
        reply = noisy.reply(CHAT, messages=ASK, logprobs=True, top_logprobs=3, max_tokens=1, **knobs)
        return reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]

    assert len(best()) == 3
    assert best(temperature=0.3, top_k=1) == best()
    assert len(choice(noisy, logprobs=0, max_tokens=3)["logprobs"]["token_logprobs"]) == 3


@pytest.mark.parametrize(
    ("reply", "more", "last"),
    [
        ("", {}, "<|im_end|>"),
        ("!", {"stop_token_ids": [33]}, "!"),
        ("!", {"stop_token_ids": [33], "include_stop": True}, "!"),
    ],
)
def test_an_echo_ends_with_the_drawn_token_even_if_that_ended_the_text(wire, reply, more, last):
    wire.engine.reply, body = reply, {"prompt": "ab", "echo": True, "logprobs": 1, **more}
    pieces = values_of("tokens", wire.events(TEXT, body))
    assert (
        choice(wire, **body)["logprobs"]["tokens"] == [token for piece in pieces for token in piece] == ["a", "b", last]
    )


def test_offsets_leave_out_the_tokens_that_the_text_does():
    with wired(reply=["x", "<|im_start|>", "y"], tokenizer=small_tokenizer(bos="<|endoftext|>")) as wire:
        echoed = choice(wire, prompt="é<|im_start|>b", echo=True, logprobs=0, max_tokens=3)
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("é<|im_start|>bxy", [0, 0, 1, 13, 14, 15, 15])


@pytest.mark.parametrize("schema", [{"type": "wibble"}, {"type": "string", "pattern": "^(ab$"}, {"enum": []}])
@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_schema_is_refused_before_any_stream(wire, schema, stream):
    assert "response_format" in wire.refusal(CHAT, shaped(schema), stream=stream)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "[A-F]{2}-[0-9]{3}"}, "[A-F]{2}-[0-9]{3}"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'root ::= "a" | "b"'}, "a|b"),
        ({"structured_outputs": {"regex": "x{3}", "disable_any_whitespace": False}}, "xxx"),
        ({"structured_outputs": {"json_object": True}, "logit_bias": {"123": 50, "125": 100}}, r"\{\s*\}"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"123": 50, "125": 100}}, r"\{\s*\}"),
        ({"guided_json": {"type": "integer", "minimum": 40, "maximum": 60, "multipleOf": 7}}, "42|49|56"),
        ({"guided_json": {"type": "boolean"}, "min_tokens": 12}, "true|false"),
    ],
)
def test_each_spelling_of_a_constraint_is_enforced(noisy, fields, pattern):
    ended = choice(noisy, **NOISY, **fields)
    assert re.fullmatch(pattern, ended["text"].strip())
    assert ended["finish_reason"] == "stop"


def test_a_tool_call_is_the_same_plain_and_streamed(wire):
    wire.engine.reply = CALL
    body = {"messages": ASK, "tools": TOOLS, "tool_choice": "required"}
    [whole], events = wire.reply(CHAT, body)["choices"], wire.events(CHAT, body)
    [call] = whole["message"]["tool_calls"]
    assert (whole["finish_reason"], json.loads(call["function"]["arguments"])) == ("tool_calls", {"city": "Oslo"})
    assert "".join(values_of("arguments", events)) == call["function"]["arguments"]
    assert wire.reply(CHAT, body, max_tokens=30)["choices"][0]["finish_reason"] == "length"


def test_reasoning_is_reported_apart(thinker):
    reply = thinker.reply(CHAT, messages=ASK, thinking_token_budget=-1)
    assert reply["choices"][0]["message"] == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}


def test_an_empty_suffix_keeps_the_markers_and_none_is_a_completion(wire):
    def prompt_tokens(**fields):
        return wire.reply(TEXT, prompt="a", **fields)["usage"]["prompt_tokens"]

    assert (prompt_tokens(), prompt_tokens(suffix=""), prompt_tokens(suffix="b")) == (1, 4, 5)
    assert "suffix" in wire.refusal(TEXT, prompt=[1], suffix="b")


def test_mistrals_stream_suits_tabby(wire):
    response = wire.send_json(
        "/v1/fim/completions", {"prompt": "a", "suffix": "b", "random_seed": 2**64 - 1, "stream": True}
    )
    *chunks, done = response.text.strip().split("\n\n")
    chunks = [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "Hello there"
    assert (chunks[-1]["choices"][0]["finish_reason"], chunks[-1]["usage"]["prompt_tokens"]) == ("stop", 5)
    assert (chunks[0]["seed"], done) == (-1, "data: [DONE]")


def test_only_the_repetition_penalty_sees_the_prompt(real):
    cats = {"prompt": "cat" + " cat" * 7, "temperature": 0, "max_tokens": 1}
    assert text(real, **cats) == text(real, **cats, frequency_penalty=2) == " cat"
    assert text(real, **cats, repetition_penalty=20) != " cat"


def test_the_frequency_penalty_sees_the_output(wire):
    wire.engine.reply = "a" * 40
    assert (
        text(wire, temperature=0, max_tokens=30)
        == "a" * 30
        != text(wire, temperature=0, max_tokens=30, frequency_penalty=2)
    )


def test_echo_scores_the_prompt(real):
    scores = choice(real, prompt="Tea is hot", echo=True, logprobs=1, max_tokens=0)["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (["Te", "a", " is", " hot"], [0, 2, 3, 6])
    first, *rest = scores["token_logprobs"]
    assert first is None
    assert all(value < 0 for value in rest)


def test_a_control_tokens_name_in_a_message_stays_text(wire):
    def prompt_tokens(content):
        return wire.reply(CHAT, messages=[{"role": "user", "content": content}])["usage"]["prompt_tokens"]

    assert prompt_tokens("<|im_end|>") == prompt_tokens("0123456789")


def test_a_suffix_needs_a_template(real):
    assert "suffix" in real.refusal(TEXT, prompt="total = ", suffix="\n")


def test_a_long_list_of_names_is_cut_short_in_a_message(wire):
    names = [f"name{index}" for index in range(1000)]
    [warning] = wire.reply(CHAT, messages=ASK, chat_template_kwargs=dict.fromkeys(names, 1))["warnings"]
    refusal = wire.refusal(CHAT, messages=ASK, tools=[{"function": {"name": name}} for name in names], tool_choice={})
    assert all("'name0', 'name1'" in text and len(text) < 200 for text in (warning, refusal))


@pytest.mark.parametrize(("path", "prompt"), [(CHAT, {"messages": ASK}), (TEXT, {"prompt": "a"})])
def test_a_body_for_vllm_has_one_order_whether_served_explained_or_translated(wire, path, prompt):
    def served_steps(body):
        return Knobs(**wire.reply(path, body, return_knobs=True)["knobs"]).steps

    plain = prompt | {"min_p": 0.1, "top_p": 0.9}
    for_vllm = plain | {"use_beam_search": False}
    translated = translate(for_vllm, "vllm", "trimtab").body
    assert served_steps(for_vllm) == Knobs(min_p=0.1, top_p=0.9, order=translated["order"]).steps == ("min_p", "top_p")
    assert served_steps(plain) == served_steps(plain | {"include_stop_str_in_output": False}) == ("top_p", "min_p")
    assert [format_of(body, "", in_yaml=False) for body in (for_vllm, plain)] == ["vllm", "openai"]
