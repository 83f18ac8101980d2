"""The plug-in in a stand-in for vLLM, on the host and on the device. `make test-vllm` runs it in the real one."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.conftest import DEVICE, INTERPRETED, needs_gpu, quiet_interpreter  # noqa: F401
from tests.vllm.engine import CLOSE, END, OPEN, PLAIN, THINKING, TOKENIZER, Engine, Request, logits_after, params_with
from trimtab import KnobError, Knobs, RequestError, Sampler, Tokenizer
from trimtab.apis.vllm import wire
from trimtab.plugins.vllm import admission, failures
from trimtab.sampling import gpu

PROMPT = [4, 5, 6, 4, 5, 7, 8, 4, 5, 9, 10]
ON_DEVICE = {"top_p": 0.8, "repetition_penalty": 1.5, "presence_penalty": 1, "no_repeat_ngram_size": 2}
ON_HOST = [
    {"dry_multiplier": 3, "dry_allowed_length": 1, "xtc_probability": 0.5},
    {"mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.9},
    {"adaptive_target": 0.2, "adaptive_decay": 0.5, "order": ["top_k", "temperature"], "top_k": 9},
]


@pytest.fixture(params=["host", "device"])
def engine_of(request, monkeypatch):
    on_device = request.param == "device"
    monkeypatch.setattr(gpu, "works_on", lambda device: on_device)
    return lambda model, **options: Engine(model, DEVICE, **options)


def alone(knobs, length, prompt=PROMPT, output=(), choice=0, until=None):
    """What a `Sampler` draws."""
    sampler = Sampler(knobs, prompt=prompt, tokenizer=TOKENIZER, output=output, choice=choice)
    while len(sampler.tokens) < length and sampler.tokens[-1:] != [until]:
        sampler.sample(logits_after(prompt + sampler.tokens))
    return sampler.tokens


def test_the_tokens_are_the_samplers_through_chunks_drafts_and_preemptions(engine_of):
    engine = engine_of(PLAIN)
    knobs = [Knobs(seed=seed, **each) for seed, each in enumerate([ON_DEVICE, *ON_HOST])]
    length = 10 if INTERPRETED else 60
    expected = [alone(each, length) for each in knobs]
    requests = [Request(params_with(each), PROMPT, likely) for each, likely in zip(knobs, expected, strict=True)]
    assert engine.generate([*requests, Request(params_with(), PROMPT)], length)[:-1] == expected
    assert engine.preemptions >= 2
    assert engine.accepted_drafts >= 5


def test_mirostat_keeps_what_it_learnt_before_each_preemption():
    knobs = [Knobs(seed=seed, **ON_HOST[1]) for seed in range(5)]
    expected = [alone(each, 40) for each in knobs]
    requests = [Request(params_with(each), PROMPT, likely) for each, likely in zip(knobs, expected, strict=True)]
    assert Engine(PLAIN).generate(requests, 40) == expected


def test_each_stage_has_its_own_knobs_and_noise(engine_of):
    knobs = Knobs(seed=4, reasoning_logit_bias={CLOSE: 1.5}, answer_top_k=3, answer_banned_tokens=[4])
    opened, closed = [*PROMPT, OPEN, 3], [*PROMPT, CLOSE]
    chosen = knobs.replace(reasoning_logit_bias={OPEN: 3, CLOSE: 3}, no_repeat_ngram_size=1)
    declined = knobs.replace(reasoning_banned_tokens=[OPEN], answer_logit_bias={OPEN: 99})
    length = 7

    def staged(knobs, prompt):
        thought = alone(knobs.for_stage("reasoning"), length, prompt, until=CLOSE)
        assert 1 < len(thought) < length - 1
        return alone(knobs.for_stage("answer"), length, prompt, thought)

    first = alone(declined.for_stage("answer").replace(logit_bias=None, banned_tokens=[4, OPEN]), 1)
    cases = [
        (knobs, opened, staged(knobs, opened)),
        (knobs, closed, alone(knobs.for_stage("answer"), length, closed)),
        (chosen, PROMPT, staged(chosen, PROMPT)),
        (declined, PROMPT, alone(declined.for_stage("answer"), length, output=first)),
    ]
    requests = [Request(params_with(knobs), prompt, likely) for knobs, prompt, likely in cases]
    assert engine_of(THINKING).generate(requests, length) == [expected for _, _, expected in cases]


def test_a_row_with_no_token_left_ends_its_request_and_not_the_engine(engine_of):
    knobs = Knobs(allowed_tokens=[4], no_repeat_ngram_size=1)
    assert engine_of(PLAIN).generate([Request(params_with(knobs), [4])], 1) == [[END]]


def test_a_row_of_nan_fails_its_request_and_no_other(engine_of, monkeypatch):
    spare = len(TOKENIZER) - 1
    broken = [*PROMPT, 4]
    monkeypatch.setattr(
        "tests.vllm.engine.logits_after", lambda text: logits_after(text) * (text[:12] != broken or math.nan)
    )
    knobs = Knobs(seed=1, logit_bias={spare: 50}, banned_tokens=[4])
    requests = [Request(params_with(knobs, stop_token_ids=[5]), prompt) for prompt in (broken, PROMPT)]
    outputs = engine_of(replace(PLAIN, spare_token=spare)).generate(requests, 1)
    assert outputs == [[spare], alone(Knobs(seed=1, banned_tokens=[4, spare]), 1)]
    assert requests[0].params.stop_token_ids == [5, spare]

    ended = [SimpleNamespace(finish_reason="stop", stop_reason=reason) for reason in (spare, 5, None, "end")]
    process_outputs = failures.reporting_failures(lambda _, outputs, when: outputs, {spare}, "error")
    assert [output.finish_reason for output in process_outputs(None, ended, 0)] == ["error", "stop", "stop", "stop"]


def test_the_token_that_tells_of_a_failure_is_one_that_no_text_needs():
    def spare(*pieces):
        tokenizer = Tokenizer([b"<end>", b"<odd>", b"<turn>", *pieces], list, end_tokens=[0], special=[0, 1, 2])
        return failures.spare_token(tokenizer, "<turn>{{ message }}")

    assert (spare(b"\xff", b"a"), spare(b"\xc3", b""), spare(b"a")) == (3, 4, 1)
    assert failures.spare_token(TOKENIZER, "") is None


def test_ids_without_a_logit_in_the_prompt_are_passed_over(engine_of):
    knobs = Knobs(seed=1, repetition_penalty=2, no_repeat_ngram_size=1)
    [output] = engine_of(PLAIN).generate([Request(params_with(knobs), [4, 2**30, 5])], 2)
    assert not {END, 4, 5} & set(output)


def test_unseeded_requests_differ_and_every_rank_draws_the_same():
    def outputs(name):
        return Engine(PLAIN, name=name).generate([Request(params_with({}), PROMPT) for _ in range(2)], 12)

    assert outputs("one engine") == outputs("one engine") != outputs("another")
    assert outputs("one engine")[0] != outputs("one engine")[1]


def test_choices_are_told_apart_by_the_index_that_vllm_adds_to_its_seed():
    parent = params_with({"top_k": 8}, seed=-7, n=2)
    parent.extra_args[wire.FIRST_CHOICE] = 3
    admission.admit(parent, PLAIN)
    child = params_with(extra_args=parent.extra_args, seed=parent.seed + 1)
    assert admission.admitted(child, PLAIN) == (Knobs(top_k=8, seed=-7), 4)


def test_vllms_own_fields_count_once_and_below_the_knobs():
    params = params_with('{"top_p": 0.5}', top_p=0.9, top_k=-1, repetition_penalty=1.2, allowed_token_ids=[4], seed=3)
    for _ in range(2):
        admission.admit(params, PLAIN)
        moved = {"top_p": 0.5, "repetition_penalty": 1.2, "allowed_tokens": [4], "seed": 3}
        assert json.loads(params.extra_args["trimtab"]) == moved
        assert params == params_with(params.extra_args["trimtab"])


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ('{"dry_multiplyer": 1}', "dry_multiplier"),
        ('{"top_p": 2}', "top_p=2"),
        ('{"banned_tokens": [16]}', "token 16 does not exist"),
        ('{"max_tokens": 5, "regex": "a"}', "set its structured_outputs.*set its max_tokens"),
        ('{"token_healing": true}', "token_healing=True: cannot be done"),
        ('{"template_date": "2025-01-31"}', "template_date=.*cannot be done"),
        ('{"talker_top_k": 1}', "which this model lacks"),
        ('{"answer_max_tokens": 1}', "answer_max_tokens=1: cannot differ by stage"),
        ({"answer_dry_sequence_breakers": ["a" * 1025]}, "answer_dry_sequence_breakers.*at most 1024"),
        ("[1]", "must be a JSON object"),
        ("{", "must be a JSON object"),
        (7, "must be a JSON object"),
    ],
)
def test_the_front_end_names_what_is_wrong(knobs, message):
    with pytest.raises((KnobError, RequestError), match=f"(?s){message}"):
        admission.admit(params_with(knobs), THINKING)


def test_a_worker_ends_a_request_that_was_never_checked():
    engine = Engine(PLAIN)
    engine.add(0, request := Request(params_with('{"top_p": 2}'), [4]))
    engine.step()
    assert request.output == [END]


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_rows_on_the_gpu_never_wait_for_it(monkeypatch):
    engine = Engine(PLAIN, DEVICE)

    def without_waiting(method):
        def call(*arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    for name in ("add", "apply"):
        monkeypatch.setattr(engine.plugin, name, without_waiting(getattr(engine.plugin, name)))
    knobs = Knobs(seed=1, **ON_DEVICE)
    assert engine.generate([Request(params_with(knobs), PROMPT)], 20) == [alone(knobs, 20)]
