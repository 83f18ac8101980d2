"""Where an upstream reads a request otherwise than its API's name suggests."""

import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HELLO, only, refusing
from trimtab import Knobs, RequestError, translate
from trimtab.core.request import Chat, Request
from trimtab.errors import UpstreamError


def thinking(**variables):
    return Chat(HELLO.messages, variables=variables)


@only("vllm", "sglang", "llamacpp")
def test_the_effort_is_sent_at_the_top_level_too(upstream, gateway):
    for effort in ("high", "none", "no_think"):
        gateway.ask(thinking(reasoning_effort=effort))
    assert [(seen.body.get("reasoning_effort"), seen.body["chat_template_kwargs"]) for seen in upstream.seen] == [
        ("high", {"reasoning_effort": "high"}),
        ("none", {"enable_thinking": False}),
        (None, {"reasoning_effort": "no_think"}),
    ]


@pytest.mark.parametrize(
    ("dialect", "variables", "field", "value"),
    [
        ("ollama", {"reasoning_effort": "none"}, "think", False),
        ("ollama", {"reasoning_effort": "minimal"}, "think", "low"),
        ("ollama", {"reasoning_effort": "high", "enable_thinking": False}, "think", False),
        ("openai", {"enable_thinking": False}, "reasoning_effort", "none"),
        ("openai", {"enable_thinking": True}, "reasoning_effort", "medium"),
        ("openai", {"enable_thinking": True, "reasoning_effort": "low"}, "reasoning_effort", "low"),
    ],
)
def test_thinking_in_each_apis_own_words(upstream, connect, variables, field, value):
    upstream.pages["/api/show"] = {"capabilities": ["completion", "thinking"]}
    assert connect().ask(thinking(**variables)).warnings == ()
    assert upstream.body[field] == value


@only("vllm")
def test_without_fresh_seeds_only_an_asked_one_is_sent(upstream, connect):
    gateway = connect(fresh_seeds=False)
    results = [gateway.ask(HELLO, n=2), gateway.ask(HELLO, seed=3)]
    results.append(connect(fresh_seeds=False, preset=Knobs(seed=4)).ask(HELLO))
    assert [(result.seed, result.start.knobs.seed) for result in results] == [(None, None), (3, 3), (4, 4)]
    assert [seen.body.get("seed") for seen in upstream.seen] == [None, None, 3, 4]


@only("openai")
def test_a_refused_seed_is_left_out_from_then_on_unless_it_is_asked_for(upstream, gateway):
    refusal = refusing('Invalid JSON payload received. Unknown name "seed": Cannot find field.')
    upstream.replies.append(refusal)
    for _ in range(2):
        result = gateway.ask(HELLO)
        assert (result.seed, result.warnings) == (None, ())
    upstream.replies.append(refusal)
    with pytest.raises(UpstreamError, match="seed"):
        gateway.ask(HELLO, seed=3)
    assert ["seed" in seen.body for seen in upstream.seen] == [True, False, False, True]


@only("openai")
def test_a_field_is_blamed_only_if_leaving_it_out_helps(upstream, gateway):
    upstream.replies += [refusing("the message 'a seed' is not allowed")] * 2
    with pytest.raises(UpstreamError, match="not allowed"):
        gateway.ask(HELLO)
    gateway.ask(HELLO)
    assert ["seed" in seen.body for seen in upstream.seen] == [True, False, True]


@only("openai")
def test_a_reasoning_model_is_spared_what_nobody_asked_of_it(upstream, connect):
    refusals = [
        refusing(f"Unsupported parameter: '{name}' is not supported with this model.")
        for name in ("stop", "temperature", "top_p")
    ]
    request = Request(HELLO, Knobs(stop=" falls"), defaults=Knobs(temperature=0.8))
    upstream.replies += refusals
    gateway = connect()
    for _ in range(2):
        result = gateway.send(request)
        assert result.text == "Rain"
        assert result.warnings[0] == "the default temperature=0.8 cannot be done: the model refuses it"
        assert not {"stop", "temperature", "top_p"} & upstream.seen[-1].body.keys()
    assert len(upstream.seen) == 5

    upstream.replies.append(refusals[1])
    with pytest.raises(UpstreamError, match="temperature"):
        gateway.ask(HELLO, temperature=0.8)
    upstream.replies.append(refusals[1])
    with pytest.raises(RequestError, match="strict"):
        connect(strict=True).send(request)


@only("vllm", "sglang")
def test_a_completion_gets_the_room_that_its_counted_prompt_leaves(upstream, gateway, dialect):
    room = wire.CONTEXT - (8 if dialect == "sglang" else 0)
    upstream.pages["/tokenize"] = {"count": 1000}
    gateway.ask("word " * 1000)
    gateway.ask([1, 2])
    upstream.pages["/tokenize"] = {"count": 3700}
    upstream.replies.append(refusing("Requested token count exceeds the model's maximum context length"))
    gateway.ask("word " * 3700, max_tokens=450)
    assert [seen.body["max_tokens"] for seen in upstream.seen] == [room - 1000, room - 2, 450, room - 3700]


def test_a_negative_seed_fits_sglangs_integers():
    body = translate({"prompt": "a", "seed": -5}, "trimtab", "sglang").body
    assert 0 <= body["sampling_params"]["sampling_seed"] < 2**63
