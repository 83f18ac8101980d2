"""Each fault is found, and nothing else is accused."""

import json
import re

import pytest

import trimtab
from tests.gateway import refusals
from tests.probe.conftest import verdicts
from tests.probe.proxy import proxy_for
from tests.probe.storyteller import storyteller
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve
from trimtab.cli.probe.experiments import KNOB_EXPERIMENTS
from trimtab.cli.probe.run import CHECKS

FIELDS = {knob: knob for knob in KNOB_EXPERIMENTS} | {
    "max_output_tokens": "max_tokens",
    "json_schema": "response_format",
}
ONE_OF_EACH_KIND = (  # Of experiment. The sweep drops every knob.
    *("max_output_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "json_schema", "presence_penalty"),
    *("logit_bias", "logprobs", "n", "typical_p", "dry_multiplier", "banned_phrases", "ignore_eos"),
)
OTHER_MEANINGS = [
    ({"count_prompt": True}, ["frequency_penalty", "presence_penalty"]),
    ({"penalize_prompt": False}, ["repetition_penalty"]),
    ({"order": ["top_k", "top_p", "min_p", "temperature"]}, ["top_p", "min_p"]),
    ({"include_stop": True}, ["stop"]),
]


def probed(proxy, *only, **options):
    return trimtab.probe(proxy.url, only=only, seed=1, **options)


def drop(proxy, knob):
    proxy.drop(FIELDS[knob], *(["top_logprobs"] if knob == "logprobs" else []))


def test_an_honest_server_is_cleared_of_everything(proxy):
    result = probed(proxy)
    assert verdicts(result) == dict.fromkeys(KNOB_EXPERIMENTS, "honoured") | dict.fromkeys(CHECKS, "passed")
    assert (result.requests, result.complete) == (len(proxy.bodies), True)


@pytest.mark.parametrize("knob", ONE_OF_EACH_KIND)
def test_a_dropped_knob_is_found(proxy, knob):
    drop(proxy, knob)
    result = probed(proxy, knob)
    assert (result.faults, result.knobs[knob].verdict, result.knobs[knob].field) == ([knob], "ignored", FIELDS[knob])


@pytest.mark.parametrize("knob", ["temperature", "seed", "max_output_tokens"])
def test_a_lost_control_accuses_no_other_knob(proxy, knob):
    drop(proxy, knob)
    assert probed(proxy, knob, "top_k", "top_a", "stop", "frequency_penalty", "seed_under_load").faults == [knob]


@pytest.mark.parametrize(("fields", "knobs"), OTHER_MEANINGS)
def test_another_meaning_is_found(proxy, fields, knobs):
    proxy.add(**fields)
    found = verdicts(probed(proxy, *knobs))
    assert found == {"max_output_tokens": "honoured"} | dict.fromkeys(knobs, "other_meaning")


def test_a_server_that_is_always_greedy_ignores_only_the_temperature(proxy):
    proxy.add(temperature=0)
    found = verdicts(probed(proxy, "temperature", "top_k", "seed"))
    assert [found[knob] for knob in ("temperature", "top_k", "seed")] == ["ignored", "unknown", "unknown"]


def test_a_cap_on_the_temperature_is_not_taken_for_another_order(proxy):
    proxy.edit = lambda body: body.update(temperature=min(body.get("temperature", 1), 2))
    finding = probed(proxy, "min_p").knobs["min_p"]
    assert finding.verdict == "honoured"
    assert finding.evidence.endswith("the server seems to cap the temperature")


@pytest.mark.parametrize("nature", [{"rounding": 0.1}, {"sureness": 30}])
def test_rounding_and_a_sure_model_accuse_nothing(nature):
    with storyteller(**nature) as model, serve(model) as url, proxy_for(url) as proxy:
        assert probed(proxy, "temperature", "min_p", "seed", "typical_p", "stream").faults == []


@pytest.mark.parametrize("raw", [False, True])
def test_a_flat_distribution_accuses_no_cut(raw):
    cuts = ("top_a", "eta_cutoff", "xtc_probability", "dynatemp_range")
    with scripted_model(None) as model, serve(model) as url, proxy_for(url) as proxy:
        assert set(verdicts(probed(proxy, *cuts, raw=raw)).values()) == {"honoured"}


def test_a_prompt_that_is_cut_is_found(proxy):
    proxy.edit = lambda body: body["messages"][0].update(content=body["messages"][0]["content"][-400:])
    finding = probed(proxy, "long_prompt").checks["long_prompt"]
    assert finding.verdict == "failed"
    assert re.fullmatch(r"a prompt of 1088 words was cut to \d+ tokens, with no error", finding.evidence)


def test_a_server_that_gives_no_counts_is_not_said_to_cut(proxy):
    proxy.edit = lambda body: body["messages"][0].update(content=body["messages"][0]["content"][-400:])
    proxy.alter = lambda data: json.dumps(json.loads(data) | {"usage": None}).encode()
    assert probed(proxy, "long_prompt").checks["long_prompt"].verdict == "unknown"


def test_a_stream_that_loses_a_chunk_is_found(proxy):
    proxy.alter = lambda data: re.sub(rb'"delta":{"content":" \w+"', b'"delta":{"content":""', data, count=1)
    assert probed(proxy, "stream").faults == ["stream"]


def test_a_seed_that_moves_under_load_is_found(proxy):
    def edit(body):
        if "seed" in body and proxy.bodies.count(body) == 1:  # It is then sent twice alone.
            body["seed"] = 0

    proxy.edit = edit
    assert probed(proxy, "seed_under_load").faults == ["seed_under_load"]


@pytest.mark.parametrize(
    ("dialect", "route", "field"),
    [
        ("ollama", "/api/chat", "repeat_penalty"),
        ("llamacpp", "/v1/chat/completions", "repeat_penalty"),
        ("vllm", "/v1/chat/completions", "repetition_penalty"),
        ("sglang", "/v1/chat/completions", "repetition_penalty"),
        ("tgi", "/v1/chat/completions", "repetition_penalty"),
        ("anthropic", "/v1/messages", "repetition_penalty"),
    ],
)
def test_each_api_is_spoken(proxy, dialect, route, field):
    result = probed(proxy, "repetition_penalty", "stop", "json_schema", "stream", dialect=dialect)
    assert set(verdicts(result).values()) == {"honoured", "passed"}
    assert (result.route, result.knobs["repetition_penalty"].field) == (route, field)
    assert any(body.get("options", body).get(field) == 2 for body in proxy.bodies)


def test_the_list_of_models_chooses_the_dialect(proxy):
    proxy.alter = lambda data: data.replace(b'"owned_by":"trimtab"', b'"owned_by":"library"')
    assert probed(proxy, "max_tokens").dialect == "ollama"
    assert trimtab.probe(f"{proxy.url}/v1", only=["max_tokens"]).dialect == "openai"


@pytest.mark.parametrize(("dialect", "lacking"), [("openai", "top_k"), ("anthropic", "min_p")])
def test_a_hosted_api_refuses_only_what_it_lacks(proxy, dialect, lacking):
    def edit(body):
        complaint = refusals.of(dialect, body, ())
        complaint = complaint or (body.get("temperature", 1) > 2 and "temperature is too high")
        return complaint and (400, {"error": {"message": complaint}})

    proxy.edit = edit
    result = probed(proxy, "temperature", "top_p", lacking, dialect=dialect)
    assert list(verdicts(result).values()) == ["honoured", "honoured", "honoured", "refused"]
    assert lacking in result.knobs[lacking].evidence


def test_a_refused_control_is_not_laid_to_the_knob(proxy):
    def edit(body):
        refused = {"temperature", "max_tokens"} & body.keys()
        return refused and (400, {"error": {"message": f"Unsupported parameter: {min(refused)}"}})

    proxy.edit = edit
    result = probed(proxy, "temperature", "top_p", "seed")
    assert list(verdicts(result).values()) == ["honoured", "refused", "unknown", "honoured"]
    assert result.knobs["max_output_tokens"].field == "max_completion_tokens"


def test_a_model_that_only_reasons_is_accused_of_nothing():
    reply = ["<think>", "Okay, the user wants me to write something, so I should think of what that might be. " * 2]
    with scripted_model(reply, chat_template=THINKING_CHATML) as model, serve(model) as url, proxy_for(url) as proxy:
        assert probed(proxy, "temperature", "top_k", "seed", "stop", "json_schema").faults == []
        assert proxy.bodies[1]["reasoning_effort"] == "none"
