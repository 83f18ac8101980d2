"""What holds on every route that generates, whatever its dialect."""

import pytest

from tests.apis.conftest import wired
from tests.apis.wire import GENERATING, messages_in, values_of, with_knobs
from trimtab import GenerationError

pytestmark = pytest.mark.parametrize("name", GENERATING)
NOISY = {"temperature": 1.5, "max_output_tokens": 12}
# The key that holds the text, in a whole reply and in a stream.
TEXT_KEYS = {
    "chat": ("content", "content"),
    "completions": ("text", "text"),
    "responses": ("output", "delta"),
    "anthropic": ("text", "text"),
    "mistral": ("content", "content"),
    "llamacpp": ("content", "content"),
    "infill": ("content", "content"),
    "ollama-generate": ("response", "response"),
    "ollama-chat": ("content", "content"),
    "tgi": ("generated_text", "text"),
    "sglang": ("text", "text"),
}


def text_of(name, reply):
    [text] = values_of(TEXT_KEYS[name][0], reply)
    return text[0]["content"][0]["text"] if name == "responses" else text


def streamed_text(name, events):
    if name == "tgi":
        events = [event for event in events if not event["token"]["special"]]
    pieces = values_of(TEXT_KEYS[name][1], events)
    return pieces[-1] if name == "sglang" else "".join(pieces)


def test_the_reported_seed_repeats_the_text_plain_and_streamed(wire, name):
    wire.engine.reply = None
    first = wire.reply(*with_knobs(name, **NOISY))
    [seed] = values_of("seed", first)
    again = with_knobs(name, **NOISY, seed=seed)
    events = wire.events(*again)
    assert text_of(name, wire.reply(*again)) == streamed_text(name, events) == text_of(name, first) != ""
    assert set(values_of("seed", events)) == {seed}


def test_characters_and_stops_may_be_split_between_tokens(wire, name):
    wire.engine.reply = "🦊語\u2028 the end"
    request = with_knobs(name, stop=["he e"], include_stop=False, temperature=0, max_output_tokens=40)
    assert text_of(name, wire.reply(*request)) == streamed_text(name, wire.events(*request)) == "🦊語\u2028 t"


def test_unknown_fields_and_models_are_warned_of(wire, name):
    path, body = with_knobs(name, colour="red")
    body |= {"flavour": 1, "model": "other"}
    for reply in (wire.reply(path, body), wire.events(path, body)):
        warnings = " ".join(values_of("warnings", reply)[0])
        assert all(word in warnings for word in ("colour", "flavour", "'other' is not served"))


def test_every_fault_is_named_at_once(wire, name):
    message = wire.refusal(*with_knobs(name, temperature="0.7", top_p=0, top_pp=0.1, presence_penalty=True))
    for words in ("temperature='0.7'", "top_p=0", "use temperature 0", "did you mean top_p?", "presence_penalty=True"):
        assert words in message


def test_null_is_absent(wire, name):
    wire.engine.reply = None
    nulls = dict.fromkeys(["top_p", "top_k", "min_p", "stop", "n", "logit_bias", "grammar", "anything"])
    plain, nulled = (wire.reply(*with_knobs(name, **NOISY, seed=3, **more)) for more in ({}, nulls))
    assert text_of(name, nulled) == text_of(name, plain)
    assert not values_of("warnings", nulled)


def test_a_trace_and_logprobs_are_reported(wire, name):
    plain, request = with_knobs(name), with_knobs(name, trace=2)
    for reply in (wire.reply(*request), wire.events(*request)):
        assert values_of("trace", reply)[0][0]["token"] == "Hello"
    for send in (wire.reply, wire.events):
        scored = str(send(*with_knobs(name, logprobs=3, logprobs_mode="raw")))
        assert scored.count("-39.") > str(send(*plain)).count("-39.") + 2  # The alternatives to a certain token.


def test_a_stream_that_breaks_ends_with_an_error_in_the_apis_shape(wire, name):
    wire.engine.break_reply(GenerationError("the KV cache is full"))
    path, body = with_knobs(name)
    assert wire.send_json(path, body).status_code == 500
    text = wire.send_json(path, body | {"stream": True}).text
    assert "the KV cache is full" in str(messages_in(text)[-1])
    assert "[DONE]" not in text


@pytest.fixture(scope="module")
def strict():
    with wired(infill=True, strict=True) as wire:
        yield wire


def test_a_strict_server_refuses_what_would_warn(strict, name):
    assert text_of(name, strict.reply(*with_knobs(name))) == "Hello there"
    assert "colour" in strict.refusal(*with_knobs(name, colour="red"))
