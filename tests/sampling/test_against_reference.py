"""The compiled path against the float64 definitions."""

import copy
from itertools import islice

import numpy as np
import pytest

from tests.sampling.cases import ROW_KINDS, SIZES, random_knobs, random_prompt, random_row
from trimtab import Knobs, Sampler, SamplingError
from trimtab.sampling.reference import ReferenceSampler

NUDGE = 2e-6
EDGES = ("top_p", "min_p", "typical_p", "tail_free_z", "top_n_sigma", "top_a", "epsilon_cutoff", "eta_cutoff")
DRAWS = 4


def agrees(reference, row, shares, token):
    expected = reference.probabilities(row)
    same_tokens = np.array_equal(expected > 1e-300, shares > 1e-300) or np.array_equal(expected > 0, shares > 0)
    return same_tokens and np.abs(expected - shares).sum() < 1e-3 and copy.deepcopy(reference).sample(row) == token


class Float32Reference(ReferenceSampler):
    """Rounds as the kernels do after the two steps that bring logits very close together: before any temperature."""

    def filtered(self, given):
        self.unit = 1.0
        return super().filtered(given)

    def temperature(self, logits):
        self.unit = self.divisor(logits)
        return super().temperature(logits)

    def rounded(self, logits):
        return (logits * self.unit).astype(np.float32).astype(float) / self.unit

    def adaptive_p(self, logits):
        self.unit = 1.0
        return self.rounded(super().adaptive_p(logits))

    def smoothing(self, logits):
        return self.rounded(super().smoothing(logits))


def nudged(reference):
    """The reference with one rounding error. The model's logits, and so their ties, stay as they are."""
    twin = copy.deepcopy(reference)
    twin.__class__ = Float32Reference
    yield twin
    # The widest nudges nearly always do. Far down the tail, one spans many tokens, and a finer one is needed.
    for factor in 1 + NUDGE * np.array([-1, 1, *np.linspace(-1, 1, 1001)]):
        for name in (name for name in EDGES if not reference.knobs.is_off(name)):
            twin = copy.deepcopy(reference)
            value = getattr(twin.knobs, name) * factor
            if name != "top_n_sigma":  # The others are shares.
                value = min(value, 1.0)
            twin.knobs = twin.knobs.replace(**{name: value})
            yield twin


def test_a_nudge_is_no_larger_than_a_rounding_error():
    knobs = Knobs(top_n_sigma=4, top_p=0.9)
    for twin in islice(nudged(ReferenceSampler(knobs, 5)), 20):
        assert (twin.knobs.top_n_sigma, twin.knobs.top_p) == pytest.approx((4, 0.9), rel=2 * NUDGE)


def rounds_away(seed, kind, sizes):
    """Fails unless the two agree, or differ only at a boundary, which is what it returns."""
    rng = np.random.default_rng([seed, ROW_KINDS.index(kind)])
    size = int(rng.choice(sizes))
    knobs, prompt = random_knobs(rng, size), random_prompt(rng, size)
    fast = Sampler(knobs, size, prompt, end_tokens=[0], choice=seed % 3)
    reference = ReferenceSampler(knobs, size, prompt, end_tokens=[0], choice=seed % 3)
    for _ in range(DRAWS):
        row = random_row(rng, kind, size)
        if reference.masked(row.astype(float)).max() == -np.inf:
            with pytest.raises(SamplingError, match="masked"):
                fast.sample(row)
            continue
        shares, token = fast.probabilities(row), fast.sample(row)
        if not agrees(reference, row, shares, token):
            assert any(agrees(twin, row, shares, token) for twin in nudged(reference)), (seed, size, knobs)
            return True
        reference.sample(row)
    return False


@pytest.mark.parametrize("kind", ROW_KINDS)
@pytest.mark.parametrize(
    ("cases", "sizes"),
    [
        pytest.param(70, SIZES, id="quick"),
        pytest.param(2500, SIZES, id="long", marks=pytest.mark.sweep),
        pytest.param(60, [49_152, 151_936], id="wide", marks=pytest.mark.sweep),
    ],
)
def test_random_knobs_in_random_orders(kind, cases, sizes):
    assert sum(rounds_away(seed, kind, sizes) for seed in range(cases)) <= 1 + cases // 100


@pytest.mark.parametrize("seed", range(12))
def test_penalties_over_a_long_history(seed):
    """Long enough for windows to slide, for repeats to reach hundreds of tokens, and for the history to be moved."""
    rng = np.random.default_rng(seed)
    size = 40
    knobs = Knobs(
        dry_multiplier=rng.uniform(0.1, 2),
        dry_base=rng.choice([1.0, 1.02, 1.75, 4.0]),
        dry_penalty_last_n=int(rng.choice([0, 50, 256])),
        dry_sequence_breakers=[[39], [1, 2, 1]][: seed % 3],
        repetition_penalty=rng.uniform(1, 1.5),
        frequency_penalty=rng.uniform(0, 0.05),
        count_prompt=seed % 2 == 0,
        penalty_window=int(rng.choice([0, 64, 300])),
        seed=seed,
    )
    refrain = rng.integers(12, size=rng.integers(1, 60)).tolist()
    prompt = (refrain * 300)[: rng.choice([0, 20, 300])]
    fast = Sampler(knobs, size, prompt)
    reference = ReferenceSampler(knobs, size, prompt)
    for position in range(240):
        if position % 8:  # The penalties would never let a repeat grow this long.
            token = refrain[(len(prompt) + position) % len(refrain)]
            fast.accept(token)
            reference.output.append(token)
            continue
        row = random_row(rng, "peaked", size)
        assert fast.probabilities(row) == pytest.approx(reference.probabilities(row), abs=1e-4)
        assert fast.sample(row) == reference.sample(row)
        if rng.random() < 0.8:
            fast.rewind(1)
            reference.output[-1] = refrain[(len(prompt) + position) % len(refrain)]
            fast.accept(reference.output[-1])
