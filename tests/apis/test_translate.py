import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trimtab
from tests.apis.wire import ASK, TOOLS
from trimtab import KnobError, Knobs, RequestError
from trimtab.apis.model_defaults import model_defaults
from trimtab.apis.registry import DIALECTS
from trimtab.apis.writing import write_request
from trimtab.core.request import Request
from trimtab.knobs.steps import DEFAULT_ORDER
from trimtab.sampling.reference import ReferenceSampler

TARGETS = [(api, target) for api in DIALECTS.values() for target in api.targets]
VALUES = {
    "temperature": [0, 0.5, 1, 1.4],
    "top_k": [0, 6],
    "top_p": [0.7, 1],
    "min_p": [0, 0.2],
    "typical_p": [0.6],
    "top_n_sigma": [1],
    "epsilon_cutoff": [0.03],
    "dynatemp_range": [0.4],
    "mirostat": [2],
    "mirostat_tau": [1.5],
    "adaptive_target": [0.2],
    "repetition_penalty": [1, 1.6],
    "frequency_penalty": [0.7],
    "presence_penalty": [-0.5],
    "dry_multiplier": [1],
    "dry_allowed_length": [1],
    "no_repeat_ngram_size": [2],
    "penalize_prompt": [False],
    "count_prompt": [True],
    "penalty_window": [3],
    "min_keep": [0, 3],
    "logit_bias": [{1: 2.5, 2: -3}],
    "banned_tokens": [[2, 3]],
}
ONE = st.sampled_from([(name, value) for name, values in VALUES.items() for value in values])
KNOBS = st.builds(
    lambda pairs, order: Knobs(**dict(pairs), order=order, max_tokens=9, seed=5),
    st.lists(ONE, max_size=4),
    st.none() | st.permutations(DEFAULT_ORDER),
)
ROWS = 2 * np.random.default_rng(0).normal(size=(4, 16))


def distributions(knobs):
    sampler = ReferenceSampler(knobs, 16, prompt=[0, 1, 4, 5, 6, 0, 1, 7, 8])
    sampler.output = [9, 1, 9, 0, 1]
    return np.array([sampler.probabilities(row) for row in ROWS])


def losses_of(knobs, target):
    return {loss.knob: loss.kind for loss in trimtab.translate(knobs, "trimtab", target).losses}


@settings(max_examples=80)
@given(KNOBS)
def test_a_request_without_losses_reads_back_to_the_same_distribution(knobs):
    prompts = [DIALECTS["openai"].read(body).request.prompt for body in ({"prompt": "a"}, {"messages": ASK})]
    expected = distributions(knobs)
    for api in DIALECTS.values():
        for prompt in prompts:
            body, losses = write_request(Request(prompt, knobs), api.target_for(prompt))
            asked = api.read(json.loads(json.dumps(body)))
            if not [loss for loss in losses if loss.knob != "seed"]:
                assert asked.warnings == ()
                np.testing.assert_allclose(distributions(asked.knobs.over(asked.defaults)), expected, atol=1e-9)


@pytest.mark.parametrize("target", [name for name in DIALECTS if name != "transformers"])
@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "a", "stream": True},
        {"prompt": "a", "suffix": "b"},
        {"prompt": [1, 2], "echo": True, "max_tokens": 0, "logprobs": 1},
        {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        {
            "messages": [
                *ASK,
                {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}]},
                {"role": "tool", "tool_call_id": "c", "name": "f", "content": "2"},
            ],
            "response_format": {"type": "json_schema", "json_schema": {"schema": {"properties": {"a": {}}}}},
        },
    ],
)
def test_the_prompt_comes_back_the_same_or_a_loss_is_listed(body, target):
    there = trimtab.translate(body, "openai", target)
    if any(loss.kind == "impossible" or loss.knob == "parallel_tool_calls" for loss in there.losses):
        assert {loss.knob for loss in there.losses} & {
            "prompt",
            "suffix",
            "token_ids",
            "echo",
            "tool_choice",
            "parallel_tool_calls",
        }
        return
    before, after = DIALECTS["openai"].read(body), DIALECTS[target].read(there.body)
    assert after.request.prompt == before.request.prompt
    assert (after.request.echo, after.request.evaluate_only) == (before.request.echo, before.request.evaluate_only)
    assert after.knobs.json_schema == before.knobs.json_schema
    assert (after.stream or there.route == "/generate_stream") == before.stream


def test_the_sources_defaults_are_sent_and_the_targets_are_overridden():
    route, body, losses, _ = trimtab.translate({"model": "m", "prompt": "a"}, "openai", "ollama")
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    options = neutral | {"frequency_penalty": 0, "presence_penalty": 0, "num_predict": 16}
    assert (route, losses) == ("/api/generate", ())
    assert body == {"model": "m", "prompt": "a", "raw": True, "stream": False, "options": options}


@pytest.mark.parametrize(
    ("knobs", "target", "expected"),
    [
        ({"temperature": 0.5, "top_k": 4}, "ollama", {}),
        ({"temperature": 0.5, "top_p": 0.9}, "ollama", {"order": "approximate"}),
        ({"temperature": 0.5, "top_p": 0.9}, "llamacpp", {}),
        ({"temperature": 0, "top_k": 4, "xtc_probability": 1}, "openai", {}),
        ({"penalty_window": 8, "dry_base": 3, "include_stop": True, "penalize_prompt": False}, "openai", {}),
        ({"penalty_window": 8, "presence_penalty": 1}, "vllm", {"penalty_window": "approximate"}),
        ({"repetition_penalty": 1.2}, "sglang", {"penalize_prompt": "approximate"}),
        ({"repetition_penalty": 2.2, "penalize_prompt": False}, "sglang", {"repetition_penalty": "impossible"}),
        ({"mirostat": 2, "top_k": 4}, "llamacpp", {"top_k": "impossible"}),
        ({"order": ["infill"], "answer_top_k": 3}, "vllm", {"order": "impossible", "answer_top_k": "impossible"}),
        ({"grammar": 'start: "a"'}, "llamacpp", {"grammar": "impossible"}),
        ({"json_schema": {"type": "object", "properties": {"a": {}}}}, "openai", {"json_schema": "approximate"}),
        ({"stop": list("abcde")}, "openai", {"stop": "impossible"}),
        ({"logprobs": 1}, "sglang", {}),
        ({"logprobs": 1, "temperature": 0.5}, "sglang", {"logprobs": "approximate"}),
        ({"order": ["infill"], "answer_top_k": 3, "trace": 2}, "trimtab", {}),
    ],
)
def test_a_loss_is_listed_only_where_it_makes_a_difference(knobs, target, expected):
    assert losses_of(Knobs(**knobs), target) == expected


def test_what_cannot_be_done_is_not_sent():
    _, body, [loss], _ = trimtab.translate(Knobs(temperature=3), "trimtab", "vllm")
    assert (body["temperature"], str(loss)) == (1, "temperature cannot be done: vLLM takes 2 at most")


@pytest.mark.parametrize("target", ["vllm", "sglang", "tgi", "llamacpp"])
def test_a_choice_is_written_as_a_constraint_that_allows_just_it(wire, target):
    tricky = 'a.b|(c) "\\\n語'
    body = trimtab.translate({"prompt": "a", "choice": [tricky], "max_tokens": 40}, "trimtab", target)
    assert json.dumps(tricky, ensure_ascii=False) in json.dumps(wire.reply(body.route, body.body), ensure_ascii=False)


@pytest.mark.parametrize(("api", "target"), TARGETS, ids=[f"{api.name}{target.path}" for api, target in TARGETS])
@pytest.mark.parametrize("seed", [-1, 2**32 - 1, -(2**63)])
def test_a_seed_never_becomes_the_random_one(api, target, seed):
    body, losses = write_request(Request("a", Knobs(seed=seed)), target, with_prompt=False)
    flat = body.get(target.knobs_in, body)
    seeds = {key: value for key, value in flat.items() if key.endswith("seed")}
    assert api.dialect.read(seeds).knobs.seed is not None or losses[0].knob == "seed"


def test_bad_arguments_are_refused():
    for request, source, target, words in [
        ({}, "openai", "claude", "target='claude': must be one of"),
        (Knobs(), "openai", "vllm", 'must be "trimtab"'),
        ([], "openai", "vllm", "must be an object"),
        ({"prompt": ["a", "b"]}, "openai", "vllm", "one at a time"),
        ({"top_k": 0}, "sglang", "vllm", "top_k=0"),
    ]:
        with pytest.raises(RequestError, match=words):
            trimtab.translate(request, source, target)


def test_transformers_is_greedy_unless_told():
    _, body, _, warnings = trimtab.translate({"temperature": 0.7, "top_p": 0.9}, "transformers", "vllm")
    assert (body["temperature"], body["max_completion_tokens"], len(warnings)) == (0, 20, 2)
    assert trimtab.translate({"do_sample": True}, "transformers", "vllm").body["top_k"] == 50
    with pytest.raises(KnobError, match="num_beams"):
        trimtab.translate({"num_beams": 4}, "transformers", "vllm")


def test_transformers_takes_what_is_written_for_it():
    from transformers import GenerationConfig

    knobs = Knobs(
        temperature=0.5, min_p=0.1, logit_bias={1: 2}, banned_tokens=[2], stop="a", n=2, logprobs=0, min_tokens=1
    )
    for each in (knobs, Knobs(temperature=0)):
        config = GenerationConfig()
        assert config.update(**trimtab.translate(each, "trimtab", "transformers").body) == {}


def test_a_models_file_gives_only_what_it_sets_and_can_be_honoured(caplog):
    config = {
        "temperature": 0.6,
        "top_p": 7,
        "num_beams": 3,
        "eos_token_id": [1],
        "max_length": 99,
        "suppress_tokens": [4],
    }
    assert model_defaults(config) == Knobs(temperature=0.6, banned_tokens=[4])
    assert all(key in caplog.text for key in ("top_p", "num_beams"))
    assert model_defaults({"do_sample": False, "temperature": 0.6, "talker_top_k": 5}) == Knobs(temperature=0)


@pytest.mark.parametrize("target", ["llamacpp", "sglang"])
@pytest.mark.parametrize(("grammar", "lost"), [('start: "a ::= b"', True), ('# Note\nroot ::= "start: a"', False)])
def test_a_lark_grammar_is_a_loss_where_only_gbnf_is_read(target, grammar, lost):
    losses = trimtab.translate({"prompt": "a", "grammar": grammar}, "openai", target).losses
    assert any("not Lark" in str(loss) for loss in losses) == lost
