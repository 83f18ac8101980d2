from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve
from trimtab import Knobs, Sampler
from trimtab.local.snapshots import SnapshotStore

BASE = {"seed": 5, "max_tokens": 12, "trace": 5}
CHAT = {"messages": [{"role": "user", "content": "Name a colour."}]}


class Playground:
    def __init__(self, client, model):
        self.client, self.model = client, model

    def traces(self, request, choice=0):
        path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
        reply = self.client.post(path, json=request).raise_for_status().json()["choices"][choice]
        return reply["trace"] + ([reply["end_trace"]] if "end_trace" in reply else [])

    def redraw(self, request, trace):
        return self.client.post("/playground/redraw", json={"request": request, "moment": trace["moment"]})

    def assert_redraws_exactly(self, request, choice=0):
        traces = self.traces(request, choice)
        assert len(traces) > 2
        for trace in traces:
            assert self.redraw(request, trace).json() | {"moment": trace["moment"]} == trace


@contextmanager
def playground(reply=None, **options):
    with scripted_model(reply, **options) as model, serve(model) as url, httpx.Client(base_url=url) as client:
        yield Playground(client, model)


@pytest.fixture(scope="module")
def noisy():
    with playground() as opened:
        yield opened


@pytest.mark.parametrize(
    "knobs",
    [
        {"temperature": 0.7, "top_p": 0.8, "xtc_probability": 0.5, "xtc_threshold": 0.01},
        {"repetition_penalty": 1.5, "penalize_prompt": False, "frequency_penalty": 1, "dry_multiplier": 1},
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
        {"adaptive_target": 0.02, "adaptive_decay": 0.5},
        {"regex": "[a-z]{3} then [0-9]+"},
        {"banned_phrases": list("ABCDEFGHIJKLMNOPQRSTUVWXYZ")},
        {"token_healing": True, "prompt": "Hello the"},
        {"min_output_tokens": 6},
    ],
    ids=lambda knobs: next(iter(knobs)),
)
def test_unchanged_knobs_redraw_every_position_exactly(noisy, knobs):
    noisy.assert_redraws_exactly(BASE | {"prompt": "abc"} | knobs)


def test_each_choice_keeps_its_own_noise(noisy):
    noisy.assert_redraws_exactly(BASE | {"prompt": "abc", "n": 2}, choice=1)


def test_each_stage_is_redrawn_under_its_own_knobs():
    with playground(["<think>", "Hm", "</think>", "Yes"], chat_template=THINKING_CHATML) as thinker:
        request = BASE | CHAT | {"reasoning_top_k": 3, "answer_top_k": 2, "regex": "Y[a-z]+"}
        thinker.assert_redraws_exactly(request)
        traces = {trace["token"]: trace for trace in thinker.traces(request)}
        changed = request | {"reasoning_top_k": 7}
        assert [thinker.redraw(changed, traces[token]).json()["steps"][-1]["kept"] for token in "me"] == [7, 2]


def test_the_real_model_is_redrawn_exactly(smol, smol_url):
    with httpx.Client(base_url=smol_url, timeout=60) as client:
        Playground(client, smol).assert_redraws_exactly(BASE | CHAT | {"top_p": 0.9, "temperature": 1.2})


def test_new_knobs_give_what_a_sampler_with_that_history_would():
    logits = np.random.default_rng(0).normal(size=271).astype(np.float32)
    new = {"repetition_penalty": 3, "penalize_prompt": False, "presence_penalty": 1, "top_k": 9, "seed": 8}
    with playground() as fixed:
        fixed.model.engine.logits = lambda tokens: logits
        prompt = np.argsort(-logits)[:4].tolist()
        request = BASE | {"prompt": prompt, "top_k": 6}
        *earlier, last = fixed.traces(request)
        calls = len(fixed.model.engine.calls)
        redrawn = fixed.redraw(request | new, last).json()
        assert len(fixed.model.engine.calls) == calls

    sampler = Sampler(Knobs(**new), len(logits), prompt)
    for trace in earlier:
        sampler.accept(trace["id"])
    expected = sampler.probabilities(logits)[[candidate["id"] for candidate in redrawn["candidates"]]]
    assert [share or 0 for share in redrawn["steps"][-1]["probabilities"]] == pytest.approx(expected)
    assert redrawn["id"] == sampler.sample(logits)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"prompt": "other"}, "needs a new run"), ({"regex": "é+"}, "does not allow"), ({"trace": 0}, "at least 1")],
)
def test_what_cannot_be_redrawn_is_refused(noisy, change, words):
    request = BASE | {"prompt": "abc"}
    refusal = noisy.redraw(request | change, noisy.traces(request)[-1])
    assert refusal.status_code == 400
    assert words in refusal.json()["error"]["message"]


def test_old_positions_are_forgotten_and_come_back_with_their_request():
    with playground() as small:
        small.model.planner.snapshots = SnapshotStore(most_bytes=4000)  # Three rows.
        request = BASE | {"prompt": "abc"}
        first, *_, last = small.traces(request)
        for seed in range(5):  # Redraws push nothing out.
            assert small.redraw(request | {"seed": seed}, last).status_code == 200
        assert small.redraw(request, first).json()["error"]["code"] == "forgotten"
        small.traces(request | {"max_tokens": 1})
        assert small.redraw(request, first).json()["steps"] == first["steps"]


@pytest.mark.parametrize(
    ("change", "reached", "words"),
    [
        ({"stop": "es"}, 7, "the stop 'es'"),
        ({"stop": "m"}, None, None),  # Only the answer can be stopped.
        ({"stop_token_ids": [ord("Y")]}, 5, "a token that ends it"),
        ({"max_tokens": 2}, 2, "the length limit"),
        ({"answer_max_tokens": 2}, 6, "the length limit"),
    ],
)
def test_a_position_past_the_new_end_is_not_redrawn(change, reached, words):
    with playground(["<think>", "Hm", "</think>", "Yes!"], chat_template=THINKING_CHATML) as thinker:
        request = BASE | CHAT
        replies = [thinker.redraw(request | change, trace) for trace in thinker.traces(request)]
        refusals = [reply.json()["error"]["message"] for reply in replies if reply.status_code != 200]
    expected = 0 if reached is None else len(replies) - reached
    assert refusals == [f"the text would end before this token, at {words}"] * expected


def test_reasoning_past_its_new_budget_is_not_redrawn():
    with playground(["<think>", "Hm", "</think>", "Yes"], chat_template=THINKING_CHATML) as thinker:
        _, within, past, *_ = thinker.traces(BASE | CHAT)
        request = BASE | CHAT | {"reasoning_budget_tokens": 1}
        assert thinker.redraw(request, within).json()["token"] == "H"
        assert "at its budget" in thinker.redraw(request, past).json()["error"]["message"]


def test_a_redraw_shows_the_models_own_probability_of_a_banned_phrase():
    request = BASE | CHAT | {"banned_phrases": ["Hello"]}
    with playground("Hello there") as greeter:
        greeter.assert_redraws_exactly(request)
        model, banned, *_ = greeter.redraw(request | {"top_k": 2}, greeter.traces(request)[0]).json()["steps"]
        assert model["probabilities"][0] == pytest.approx(1)
        assert (banned["name"], banned["probabilities"][0]) == ("banned_phrases", None)
