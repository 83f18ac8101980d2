"""The draw follows its distribution, and its noise is fixed for good."""

import numpy as np
import pytest
from scipy import stats

from tests.sampling.cases import random_row
from trimtab import Knobs, Sampler
from trimtab.sampling import noise
from trimtab.sampling.reference import ReferenceSampler

LEVEL = 1e-3
# Made with integers alone, so that no library's generator can change it.
ROW = ((np.arange(5000) ** 2 * 7919 % 10_007) / 1024).astype(np.float32)


def draws(knobs, count=8, kind=Sampler, **options):
    sampler = kind(knobs, len(ROW), **options)
    return [sampler.sample(ROW) for _ in range(count)]


def assert_fits(tokens, shares):
    """A chi-square test, with unlikely tokens pooled into bins of about fifty draws."""
    counts, order = np.bincount(tokens, minlength=len(shares)), np.argsort(-shares)
    assert not counts[shares == 0].any()
    order = order[shares[order] > 0]
    bins = np.unique(np.minimum(np.cumsum(shares[order]), 1 - 1e-9) * len(tokens) // 50, return_inverse=True)[1]
    observed, expected = np.bincount(bins, counts[order]), np.bincount(bins, shares[order] * len(tokens))
    assert len(observed) > 2 and stats.chisquare(observed, expected).pvalue > LEVEL


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("kind", ["peaked", "flat", "tied"])
@pytest.mark.parametrize("values", [{}, {"temperature": 1.5, "top_p": 0.8}, {"top_k": 40}], ids=str)
def test_draws_follow_the_distribution(values, kind, count):
    row, knobs = random_row(np.random.default_rng(1), kind, 1500), Knobs(**values, seed=5)
    sampler = Sampler(knobs, len(row))
    assert_fits([sampler.sample(row) for _ in range(count)], ReferenceSampler(knobs, len(row)).probabilities(row))


def test_first_draws_of_neighbouring_seeds_follow_the_distribution():
    row = np.linspace(0, 2, 10, dtype=np.float32)
    tokens = [Sampler(Knobs(seed=seed), 10).sample(row) for seed in range(1500)]
    assert_fits(tokens, Sampler(Knobs(), 10).probabilities(row))


def test_one_draw_says_nothing_of_the_next():
    sampler = Sampler(Knobs(seed=0), 8)
    tokens = np.array([sampler.sample(np.zeros(8, np.float32)) for _ in range(20_000)])
    assert_fits(tokens[::2] * 8 + tokens[1::2], np.full(64, 1 / 64))


def test_the_noise_is_exponential_and_independent_within_a_group():
    values = np.array([noise.exponentials(7, position, np.arange(256)) for position in range(1000)])
    assert stats.kstest(values.ravel(), "expon").pvalue > LEVEL
    assert stats.kstest(values.sum(axis=1), "gamma", args=(256,)).pvalue > LEVEL


def test_xtc_acts_as_often_as_asked():
    sampler = Sampler(Knobs(xtc_probability=0.3, top_k=1, order=["xtc"], seed=0), 2)
    cuts = sum(sampler.sample(np.log([0.6, 0.4])) for _ in range(3000))
    assert stats.binomtest(cuts, 3000, 0.3).pvalue > LEVEL


@pytest.mark.parametrize("kind", [Sampler, ReferenceSampler])
@pytest.mark.parametrize(
    ("knobs", "choice", "tokens"),
    [
        (Knobs(seed=0), 0, [2713, 541, 260, 1492, 3981, 1028, 1892, 2789]),
        (Knobs(seed=0), 1, [1716, 92, 3823, 2857, 4689, 2200, 2497, 4301]),
        (Knobs(seed=-(2**63)), 0, [1472, 3549, 3007, 4778, 109, 2938, 4229, 1238]),
        (Knobs(seed=2**63 - 1), 0, [2440, 438, 4993, 4636, 1807, 2659, 1147, 1936]),
        (Knobs(seed=7).for_stage("talker"), 0, [617, 12, 2346, 3754, 4273, 4082, 1147, 3380]),
        (Knobs(seed=7, temperature=1.5, top_p=0.5), 0, [1427, 3298, 3349, 1827, 3424, 3823, 4753, 4689]),
        (Knobs(seed=7, top_k=40, repetition_penalty=1.1), 0, [3756, 3981, 1359, 4179, 1456, 3734, 2894, 1936]),
        (Knobs(seed=7, top_k=5, xtc_probability=0.5), 0, [1359, 1359, 1359, 3146, 1359, 1359, 3536, 3981]),
    ],
)
def test_stored_seeds_keep_their_tokens(kind, knobs, choice, tokens):
    """Users store seeds. If this fails, the change is wrong; the tokens are never updated."""
    assert draws(knobs, kind=kind, choice=choice) == tokens


def test_each_seed_choice_and_stage_has_its_own_noise():
    stages = [Knobs(seed=seed) for seed in (0, 1, -1)] + [Knobs(seed=0).for_stage(name) for name in ("a", "b")]
    outputs = [tuple(draws(knobs, choice=choice)) for knobs in stages for choice in (0, 1)]
    assert len(set(outputs)) == len(outputs)


def test_noise_depends_on_the_position_and_not_on_what_came_before():
    expected = draws(Knobs(seed=3))
    assert draws(Knobs(seed=3), prompt=[1, 2, 3]) == expected
    assert draws(Knobs(seed=3), 5, output=[9, 9, 9]) == expected[3:]


def test_cutting_other_tokens_leaves_the_winner():
    expected = draws(Knobs(seed=3))
    assert draws(Knobs(seed=3, allowed_tokens=[*expected, *range(0, 5000, 7)])) == expected


def test_an_absent_seed_is_drawn_and_can_be_used_again():
    sampler = Sampler(Knobs(), len(ROW))
    assert [sampler.sample(ROW) for _ in range(8)] == draws(Knobs(seed=sampler.seed))
    assert sampler.seed != Sampler(Knobs(), len(ROW)).seed
