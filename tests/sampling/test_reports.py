"""Log probabilities and the trace."""

import numpy as np
import pytest

from tests.sampling.cases import ROW_KINDS, SIZES, random_knobs, random_row
from trimtab import Knobs, Sampler
from trimtab.sampling.edits import Edit
from trimtab.sampling.reference import ranked, softmax

LOGITS = np.log([0.5, 0.2, 0.15, 0.1, 0.05])


@pytest.mark.parametrize("mode", ["raw", "processed"])
@pytest.mark.parametrize("kind", ROW_KINDS)
def test_logprobs_match_a_full_sort_and_leave_the_draw_alone(kind, mode):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        size, count = int(rng.choice(SIZES)), int(rng.choice([0, 1, 5, 20]))
        knobs = random_knobs(rng, size).replace(banned_tokens=None, allowed_tokens=None, min_output_tokens=None)
        row = random_row(rng, kind, size)
        sampler = Sampler(knobs.replace(logprobs=count, logprobs_mode=mode, trace=seed % 2), size)
        shares = softmax(row.astype(float)) if mode == "raw" else sampler.probabilities(row)
        token, (logprob, top), _ = sampler.draw(row)
        assert token == Sampler(knobs, size).sample(row)
        assert np.exp(logprob) == pytest.approx(shares[token], rel=1e-5)
        likely = [(other, pytest.approx(np.exp(value), rel=1e-5)) for other, value in top if value > -600]
        assert likely == [(other, shares[other]) for other in ranked(shares)[:count] if shares[other] > np.exp(-600)]


def test_a_ban_for_one_draw_leaves_the_raw_logprobs_and_the_next_draw():
    sampler = Sampler(Knobs(temperature=0, logprobs=1), 5)
    token, logprobs, _ = sampler.draw(LOGITS, edits=[Edit("banned", [0])])
    assert (token, logprobs.logprob, logprobs.top[0][0]) == (1, pytest.approx(LOGITS[1]), 0)
    assert sampler.draw(LOGITS).token == 0


def test_a_draw_reports_only_what_was_asked_for():
    assert Sampler(Knobs(temperature=0), 5).draw(LOGITS) == (0, None, None)


def test_the_trace_shows_what_each_step_kept():
    sampler = Sampler(Knobs(banned_tokens=[1], top_k=3, top_p=0.8), 5)
    trace = sampler.trace(LOGITS, top=4)
    assert trace.tokens == (0, 1, 2, 3)
    assert [(step.name, step.kept, step.probabilities) for step in trace.steps] == [
        ("model", 5, pytest.approx((0.5, 0.2, 0.15, 0.1))),
        ("banned_tokens", 4, pytest.approx((0.625, None, 0.1875, 0.125))),
        ("top_k", 3, pytest.approx((2 / 3, None, 0.2, 2 / 15))),
        ("top_p", 2, pytest.approx((10 / 13, None, 3 / 13, None))),
    ]
    assert [trace.cut_by(token) for token in trace.tokens] == [None, "banned_tokens", None, "top_p"]
    assert sampler.tokens == []


def test_a_draws_trace_holds_its_token_and_the_best_at_both_ends():
    sampler = Sampler(Knobs(trace=1, logit_bias={4: 3}, seed=0), 5)
    for _ in range(20):
        token, _, trace = sampler.draw(LOGITS)
        assert trace.tokens == tuple(dict.fromkeys([0, 4, token]))


def test_steps_that_are_off_do_not_run():
    assert Sampler(Knobs(top_p=1, min_p=0, temperature=1, top_k=2), 5).steps == ("top_k",)
    assert Sampler(Knobs(temperature=0, top_k=2, presence_penalty=1), 5).steps == ("frequency", "greedy")
