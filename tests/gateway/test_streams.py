"""What passes through, and the ends that the gateway supplies, for every kind of upstream."""

import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HANG, HELLO, Reply, only
from tests.scripted import scripted_model
from trimtab import Knobs, RequestError
from trimtab.core.events import Start
from trimtab.core.request import Request
from trimtab.text.formats.description import ChatFormat
from trimtab.text.infill.prompt import Infill

both_prompts = pytest.mark.parametrize("prompt", ["Hello", HELLO], ids=["text", "chat"])


@both_prompts
@pytest.mark.parametrize("length", [False, True])
def test_text_ending_and_counts(upstream, gateway, prompt, length):
    upstream.length = length
    result = gateway.ask(prompt, max_tokens=9)
    finish = result.choices[0].finish
    assert (result.text, result.warnings) == ("Rain falls 🌧", ())
    assert (finish.reason, finish.cause) == (("length", "length") if length else ("stop", "end_token"))
    assert (result.prompt_tokens, result.output_tokens) == (wire.PROMPT_TOKENS, 3 if length else 4)


def test_the_model_is_found(gateway, dialect):
    served = gateway.gateway.served
    assert (served.name, served.context) == (wire.MODEL, None if dialect == "openai" else wire.CONTEXT)
    assert gateway.run(gateway.gateway.ready())


@both_prompts
def test_any_cut_of_the_bytes_reads_the_same(upstream, gateway, prompt):
    def byte_by_byte(events):
        return [bytes([byte]) for byte in b": ping\n\n" + b"".join(events).replace(b"\n", b"\r\n")]

    upstream.texts = ["a\u2028", "é\n", "\x85🌧"]
    upstream.replies.append(Reply(byte_by_byte))
    assert gateway.ask(prompt).text == "".join(upstream.texts)


@both_prompts
@pytest.mark.parametrize("alternatives", [0, 1, 2])
def test_logprobs(gateway, prompt, alternatives):
    tokens = gateway.ask(prompt, logprobs=alternatives).tokens
    assert [(token.text, token.logprob) for token in tokens] == [("Rain", -0.5), (" falls", -0.5), (" 🌧", -0.5)]
    assert [(other.text, other.logprob) for other in tokens[0].top] == [("Rain", -0.5), ("other", -2)][:alternatives]


@both_prompts
@pytest.mark.parametrize(
    ("knobs", "text", "matched"),
    [
        ({"stop": "n fa"}, "Rai", "n fa"),
        ({"stop": ["n falls", " f"]}, "Rain", " f"),
        ({"stop": "al", "include_stop": True}, "Rain fal", "al"),
        ({"stop": [*"vwxyz", "ls"]}, "Rain fal", "ls"),
        ({"stop": " 🌧!"}, "Rain falls 🌧", None),
    ],
)
def test_stops_mean_what_they_do_here(gateway, prompt, knobs, text, matched):
    result = gateway.ask(prompt, **knobs)
    assert (result.text, result.choices[0].finish.stop, result.finish_reason) == (text, matched, "stop")


@both_prompts
def test_a_stop_hangs_up_and_still_counts(upstream, gateway, prompt, dialect):
    upstream.replies.append(Reply(lambda events: [*events[: 2 + (prompt is HELLO)], HANG]))
    result = gateway.ask(prompt, stop=" falls", logprobs=0, max_tokens=9)
    assert upstream.dropped.acquire(timeout=30)
    assert ([token.text for token in result.tokens], result.output_tokens) == (["Rain"], 2)
    if dialect == "openai":
        assert upstream.body["stop"] == [" falls"]
        assert "did not count the prompt" in result.warnings[-1]
    else:
        assert " falls" not in str(upstream.body)
        assert result.prompt_tokens == wire.PROMPT_TOKENS


@only("vllm")
def test_a_stop_waits_for_the_minimum_length(upstream, gateway):
    upstream.texts = ["a.", "b.", "c.", "d"]
    result = gateway.ask(stop=".", min_tokens=2)
    assert (result.text, result.warnings, upstream.body["min_tokens"]) == ("a.b.c", (), 2)


@only("vllm")
def test_a_stop_does_not_cut_constrained_text(upstream, gateway):
    upstream.texts = ['{"a"', ": 1}"]
    result = gateway.ask(json_schema={"type": "object"}, stop=":")
    assert (result.text, result.warnings) == ('{"a": 1}', ())
    with pytest.raises(RequestError, match="indentation or time"):
        gateway.send(Request("a", Knobs(regex="a"), min_indent=1))


@only("vllm")
@pytest.mark.parametrize(
    ("knobs", "text", "expected"),
    [
        ({"regex": "(a,)+b?(,c)*", "stop": ","}, "a,a,b,c", "a,a,b"),
        ({"regex": "[aé,]+", "stop": ",", "include_stop": True}, "aé,a", "aé,"),
        ({"choice": ["no, never", "no"], "stop": ","}, "no, never", "no"),
        ({"json_schema": {"type": "integer", "minimum": 10}, "stop": "0"}, "10203", "102"),
    ],
)
def test_a_stop_ends_constrained_text_where_it_does_on_a_local_model(upstream, gateway, knobs, text, expected):
    upstream.texts = list(text)
    with scripted_model(text) as model:
        local = model.complete(">", Knobs(**knobs))
    relayed = gateway.ask(**knobs)
    assert (relayed.text, relayed.choices[0].finish.cause, relayed.warnings) == (expected, "stop_string", ())
    assert local.text == expected


@only("vllm")
def test_a_stop_is_named_where_only_the_upstream_knows_the_constraint(upstream, gateway, connect):
    upstream.texts = ["a", "b"]
    knobs = {"grammar": 'start: "a" "b"? | <|im_start|>', "stop": "b"}
    result = gateway.ask(**knobs)
    assert result.text == "ab"
    assert "stop is not applied" in result.warnings[0]
    with pytest.raises(RequestError, match="strict is on"):
        connect(strict=True).ask(**knobs)


@only("vllm", "sglang")
def test_a_stop_id_is_told_from_an_end_token(upstream, gateway, dialect):
    key = "stop_reason" if dialect == "vllm" else "matched_stop"
    for token, cause in ((5, "stop_token"), (2, "end_token")):
        choice = {"text": "a", "finish_reason": "stop", key: token}
        upstream.replies.append(Reply([wire.event({"choices": [choice], "usage": wire.usage(2)}), wire.DONE]))
        finish = gateway.ask(stop_token_ids=[5]).choices[0].finish
        assert (finish.cause, finish.last_token.id) == (cause, token)


@pytest.mark.parametrize(
    ("limit", "text", "cause"), [({"min_indent": 2}, "a\n  b\n ", "indent"), ({"time_limit": 0.0}, "a\n", "time")]
)
def test_limits_on_indentation_and_time(upstream, gateway, limit, text, cause):
    upstream.texts = ["a", "\n", "  b\n", " c"]
    choice = gateway.send(Request("def", **limit)).choices[0]
    assert (choice.text, choice.finish.cause, choice.finish_reason) == (text, cause, "length")


def seed_in(body):
    return body.get("options", body.get("parameters", body))["seed"]


def test_choices_have_seeds_of_their_own_that_the_reported_seed_repeats(upstream, gateway):
    first = gateway.ask(n=3)
    seeds = sorted(seed_in(seen.body) for seen in upstream.seen)
    assert [choice.text for choice in first.choices] == ["Rain falls 🌧"] * 3
    assert sum(isinstance(event, Start) for _, event in gateway.events) == 1
    assert (first.prompt_tokens, first.start.knobs.n, len(set(seeds))) == (wire.PROMPT_TOKENS, 3, 3)
    assert all(seen.body.get("n", 1) == 1 for seen in upstream.seen)
    gateway.ask(n=3, seed=first.seed)
    assert sorted(seed_in(seen.body) for seen in upstream.seen[3:]) == seeds


@only("vllm")
def test_a_call_larger_than_the_bound_takes_turns(upstream, connect):
    gateway = connect(most_running=2)
    results = gateway.run(gateway.gather(*(Request(prompt, Knobs(n=2)) for prompt in "abc")))
    assert [len(result.choices) for result in results] == [2, 2, 2]
    assert sorted(seen.body["prompt"] for seen in upstream.seen) == list("aabbcc")
    assert len({seen.port for seen in upstream.seen}) <= 2


@both_prompts
def test_connections_are_used_again(upstream, gateway, prompt, monkeypatch):
    monkeypatch.setattr("trimtab.server.gateway.transport._LAST_BYTES_SECONDS", 30)
    for _ in range(3):
        gateway.ask(prompt)
    assert len({seen.port for seen in upstream.seen}) == 1


@only("vllm")
def test_a_reply_is_whole_even_if_the_upstream_then_lingers(upstream, gateway):
    upstream.replies.append(Reply(lambda events: [*events, HANG]))
    assert gateway.ask().text == "Rain falls 🌧"
    assert upstream.dropped.acquire(timeout=30)


def test_echo_and_evaluating_only(gateway):
    result = gateway.send(Request("Hello", echo=True, evaluate_only=True))
    assert (result.start.prompt_text, result.text, result.finish_reason) == ("Hello", "", "length")
    assert (result.prompt_tokens, result.output_tokens) == (wire.PROMPT_TOKENS, 0)


@only("vllm", "sglang")
@pytest.mark.parametrize("prompt", ["It is", [5, 6]])
def test_a_scored_prompt_is_split_from_the_output(upstream, gateway, prompt):
    top = [None, {" was": -1.0, " is": -2.0}, {" so": -0.5}]
    scores = {"tokens": ["It", " is", " so"], "token_logprobs": [None, -2.0, -0.5], "top_logprobs": top}
    choice = {"text": "It is so", "logprobs": scores, "finish_reason": "length"}
    upstream.replies.append(Reply([wire.event({"choices": [choice], "usage": wire.usage(1, prompt=2)}), wire.DONE]))
    result = gateway.send(Request(prompt, Knobs(logprobs=1, max_tokens=1), echo=True))
    assert upstream.body["echo"] is True
    assert (result.start.prompt_text, result.text, [token.text for token in result.tokens]) == ("It is", " so", [" so"])
    scored = [(token.logprob, [other.text for other in token.top]) for token in result.start.prompt]
    assert scored == [(None, []), (-2.0, [" was"])]


@pytest.mark.parametrize(
    ("dialect", "key"), [("vllm", "reasoning"), ("sglang", "reasoning_content"), ("ollama", "thinking")]
)
def test_reasoning_is_kept_apart_and_no_stop_ends_it(upstream, gateway, dialect, key):
    thought = wire.line({"message": {key: "Hm."}}) if dialect == "ollama" else wire.delta(**{key: "Hm."})
    upstream.replies.append(Reply(lambda events: [thought, *events]))
    result = gateway.ask(HELLO, stop=".")
    assert (result.reasoning, result.text, result.choices[0].finish.reasoning_tokens) == ("Hm.", "Rain falls 🌧", 1)


@only("vllm")
def test_a_given_chat_format_tells_reasoning_from_the_answer(upstream, connect):
    upstream.texts = ["<think>", "Hm.", "</think>", "Yes."]
    chat_format = ChatFormat(reasoning={"open": "<think>", "close": "</think>"})
    [choice] = connect(chat_format=chat_format).ask(HELLO).choices
    assert (choice.reasoning, choice.text) == ("Hm.", "Yes.")


@only("openai")
def test_the_gateway_itself_stops_at_the_suffix(upstream, gateway):
    upstream.texts = ["x = 1\n", "return x\n", "more\n"]
    assert gateway.ask(Infill("def f():\n", "\nreturn x\n"), stop_at_suffix=True, stop="z").text == "x = 1"
    assert "stop" not in upstream.body
