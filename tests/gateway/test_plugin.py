"""A gateway in front of a vLLM that has Trimtab's plug-in, or lacks it, or loses it."""

import json

import pytest

from tests.gateway.stand_in import HELLO, only
from trimtab import KnobError, Knobs, RequestError
from trimtab.apis.vllm import wire
from trimtab.errors import UpstreamError
from trimtab.knobs import KNOBS
from trimtab.knobs.declaration import CONSTRAINT, LENGTH, OUTPUT
from trimtab.server.gateway import backend

pytestmark = only("vllm")
PLUGIN = {"version": 1, "vocab_size": 100, "stages": ["reasoning", "answer"]}
SAMPLING = {"seed": -1, "temperature": 3.0, "dry_multiplier": 0.8, "order": ["min_p"], "reasoning_top_k": 3}


def knobs_in(body):
    return json.loads(body["vllm_xargs"]["trimtab"])


def test_sampling_goes_to_the_plugin_and_the_loop_to_vllm(upstream, connect):
    upstream.plugin = PLUGIN
    upstream.texts = ["a"]
    gateway = connect()
    result = gateway.ask(HELLO, **SAMPLING, banned_tokens=[7], max_tokens=5, regex="a+", logprobs=1)
    assert result.warnings == ()
    assert knobs_in(upstream.body) == SAMPLING | {"banned_tokens": [7]}
    own = {"max_completion_tokens": 5, "structured_outputs": {"regex": "a+"}, "top_logprobs": 1}
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    assert upstream.body.items() >= (own | neutral).items()
    assert not {"seed", "logit_bias"} & upstream.body.keys()
    assert gateway.gateway.served.stages == ("reasoning", "answer")


def test_choices_share_the_seed_and_are_numbered(upstream, connect):
    upstream.plugin = PLUGIN
    result = connect().ask(HELLO, n=3)
    assert [knobs_in(seen.body) for seen in upstream.seen] == [{"seed": result.seed}] * 3
    assert sorted(seen.body["vllm_xargs"].get("trimtab_choice", 0) for seen in upstream.seen) == [0, 1, 2]


def test_what_the_plugin_cannot_do_is_refused_without_advice(upstream, connect):
    upstream.plugin = PLUGIN | {"stages": []}
    gateway = connect()
    with pytest.raises(RequestError, match=r"^token_healing cannot be done[^;]*$"):
        gateway.ask(token_healing=True)
    with pytest.raises(KnobError, match=r"(?s)no stages.*token 100 does not exist"):
        gateway.ask(reasoning_top_k=1, banned_tokens=[100])


@pytest.mark.parametrize("knobs", [{"dry_multiplier": 1}, {"reasoning_top_k": 1}, {"temperature": 3}])
def test_without_it_a_refusal_says_how_to_get_it(gateway, knobs):
    with pytest.raises(RequestError, match=f"cannot be done.*start vLLM with {wire.FLAG}"):
        gateway.ask(**knobs)


def test_a_preset_that_needs_it_is_checked_at_the_start(upstream, connect):
    with pytest.raises(RequestError, match=wire.FLAG):
        connect(preset=Knobs(mirostat=2))
    upstream.plugin = PLUGIN
    connect(preset=Knobs(mirostat=2)).ask()
    assert knobs_in(upstream.body)["mirostat"] == 2


def test_a_plugin_of_another_version_is_not_used(upstream, connect):
    upstream.plugin = PLUGIN | {"version": 2}
    connect().ask()
    assert "vllm_xargs" not in upstream.body


def test_a_restart_that_drops_or_adds_it_is_noticed(upstream, connect, monkeypatch):
    upstream.plugin = PLUGIN
    gateway = connect()
    upstream.plugin = None
    with pytest.raises(UpstreamError, match="no longer has Trimtab's plug-in") as raised:
        gateway.ask(mirostat=2)
    assert (raised.value.status, upstream.seen) == (502, [])
    with pytest.raises(RequestError, match="cannot be done"):
        gateway.ask(mirostat=2)
    upstream.plugin = PLUGIN
    monkeypatch.setattr(backend, "_STALE_SECONDS", 0)
    gateway.ask(mirostat=2)
    assert knobs_in(upstream.body)["mirostat"] == 2


def test_no_knob_of_the_loop_is_left_to_the_sampler(dialect):
    of_the_loop = {name for name, knob in KNOBS.items() if knob.group in (LENGTH, OUTPUT, CONSTRAINT)}
    assert all(map(wire.refusal, of_the_loop))
