"""Each step against figures worked out by hand, on both paths."""

import math

import numpy as np
import pytest

from trimtab import Knobs, Sampler
from trimtab.knobs.steps import STEPS
from trimtab.sampling.kernels.dispatch import OPS, dispatcher
from trimtab.sampling.reference import ReferenceSampler

P = [0.5, 0.2, 0.15, 0.1, 0.05]  # Its entropy is 1.3331 nats, and its logits' deviation 0.7635.
LOGITS = np.log(P).astype(np.float32)
ENTROPY = -sum(p * math.log(p) for p in P)

both_paths = pytest.mark.parametrize("kind", [Sampler, ReferenceSampler])


def normalised(weights):
    return pytest.approx(np.divide(weights, np.sum(weights)), rel=1e-5)


@both_paths
@pytest.mark.parametrize(
    ("values", "kept"),
    [
        ({"top_k": 2}, [0, 1]),
        ({"top_k": 6}, [0, 1, 2, 3, 4]),
        ({"top_k": 1, "min_keep": 3}, [0]),
        ({"top_p": 0.69}, [0, 1]),
        ({"top_p": 0.71}, [0, 1, 2]),
        ({"top_p": 1e-300}, [0]),
        ({"top_p": 0.1, "min_keep": 3}, [0, 1, 2]),
        ({"min_p": 0.25}, [0, 1, 2]),
        ({"min_p": 1.0}, [0]),
        ({"typical_p": 0.3}, [1, 2]),  # Surprises are 0.64, 0.28, 0.56, 0.97 and 1.66 from the entropy.
        ({"typical_p": 0.4}, [0, 1, 2]),
        ({"typical_p": 0.1, "min_keep": 2}, [1, 2]),
        ({"tail_free_z": 0.9}, [0]),  # The second differences are 0.25, 0 and 0.
        ({"top_n_sigma": 1.5}, [0, 1]),  # The gaps are 0.92, 1.20, 1.61 and 2.30.
        ({"top_n_sigma": 1.6}, [0, 1, 2]),
        ({"top_a": 0.5}, [0, 1, 2]),  # 0.5 × 0.5² = 0.125
        ({"epsilon_cutoff": 0.12}, [0, 1, 2]),
        ({"epsilon_cutoff": 0.9}, [0]),
        ({"eta_cutoff": 0.09}, [0, 1, 2, 3]),  # 0.3 × e^−H = 0.079
        ({"eta_cutoff": 0.64}, [0]),  # 0.8 × e^−H = 0.211
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [2, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.3}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12, "min_keep": 4}, [0, 1, 2, 3, 4]),
        ({"mirostat": 2, "mirostat_tau": 1.5}, [0, 1, 2]),  # p ≥ 2^−3
        ({"mirostat": 1, "mirostat_tau": 1.0}, [0, 1]),  # s = 1.28, and k = 2.4
        ({"banned_tokens": [0], "top_k": 1}, [1]),
        ({"allowed_tokens": [4, 3], "top_p": 0.6}, [3]),
        ({"temperature": 0, "xtc_probability": 1, "typical_p": 0.1, "dynatemp_range": 1}, [0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 1]),  # Renormalised, two hold 0.82.
        ({"top_k": 3, "top_p": 0.8, "order": ["top_p"]}, [0, 1, 2]),
        ({"min_p": 0.25, "top_p": 0.8, "order": ["min_p"]}, [0, 1]),
    ],
    ids=str,
)
def test_a_truncation_keeps(kind, values, kept):
    expected = [p if token in kept else 0 for token, p in enumerate(P)]
    assert kind(Knobs(**values), 5).probabilities(LOGITS) == normalised(expected)


@both_paths
@pytest.mark.parametrize(
    ("values", "weights"),
    [
        ({"temperature": 0.5}, np.square(P)),
        ({"temperature": 0.5, "top_p": 0.8}, [0.25, 0.04, 0, 0, 0]),
        ({"temperature": 0.5, "top_p": 0.8, "order": ["top_p"]}, [0.25, 0.04, 0.0225, 0, 0]),
        ({"temperature": 0.5, "logit_bias": {1: math.log(2)}}, [0.25, 0.16, 0.0225, 0.01, 0.0025]),
        (
            {"temperature": 0.5, "logit_bias": {1: math.log(2)}, "order": ["temperature"]},
            [0.25, 0.08, 0.0225, 0.01, 0.0025],
        ),
        ({"dynatemp_range": 0.5}, np.power(P, 1 / (0.5 + ENTROPY / math.log(5)))),
        ({"dynatemp_range": 2, "dynatemp_exponent": 2}, np.power(P, 1 / (3 * (ENTROPY / math.log(5)) ** 2))),
        ({"smoothing_factor": 0.5}, [math.exp(-0.5 * math.log(2 * p) ** 2) for p in P]),
        ({"smoothing_factor": 0.5, "smoothing_curve": 3}, [math.exp(0.5 * math.log(2 * p) ** 3) for p in P]),
        ({"adaptive_target": 0.2}, np.exp([-5, 0, -5 / 21, -5 / 6, -5 / 3])),  # u = 1, 0, 1/6, 1/3, 1/2
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_step_reshapes(kind, values, weights):
    assert kind(Knobs(**values), 5).probabilities(LOGITS) == normalised(weights)


@both_paths
@pytest.mark.parametrize(("z", "count"), [(0.4, 1), (0.6, 2), (0.8, 4)])
def test_tail_free_cuts_where_the_curvature_passes(kind, z, count):
    logits = np.log([20, 12, 8, 6, 4, 4]).astype(np.float32)  # Second differences: 4, 2, 0, 2.
    assert np.count_nonzero(kind(Knobs(tail_free_z=z), 6).probabilities(logits)) == count


@both_paths
@pytest.mark.parametrize(
    ("values", "kept"),
    [({"top_k": 300}, 300), ({"top_p": 0.5}, 512), ({"typical_p": 0.25}, 256), ({"temperature": 0}, 1)],
)
def test_ties_go_to_the_lower_id(kind, values, kept):
    sampler, row = kind(Knobs(**values, seed=0), 1024), np.zeros(1024, np.float32)
    assert np.flatnonzero(sampler.probabilities(row)).tolist() == list(range(kept))
    assert max(sampler.sample(row) for _ in range(50)) < kept


@both_paths
def test_mirostat_narrows_after_a_surprise(kind):
    seen = {}
    for seed in range(40):
        sampler = kind(Knobs(mirostat=2, mirostat_tau=1.5, mirostat_eta=1, seed=seed), 5)
        token = sampler.sample(LOGITS)
        seen[token] = np.count_nonzero(sampler.probabilities(LOGITS))
    assert seen == {0: 4, 1: 2, 2: 1}  # μ goes from 3 to 3.73, 2.41 or 2.00.


@both_paths
def test_adaptive_p_aims_lower_after_a_likely_token(kind):
    sampler = kind(Knobs(adaptive_target=0.2, adaptive_decay=0.875), 5)
    sampler.sample(np.array([0, -np.inf, -np.inf, -np.inf, -np.inf], np.float32))
    assert sampler.probabilities(LOGITS).argmax() == 3  # The average is 0.3, so it aims at 0.1.


EXTREMES = {
    "temperature": [5e-324, 1e-40, 1e40, 1e308],
    "repetition_penalty": [5e-324, 1e308],
    "logit_bias": [{0: 1e308, 1: -1e308}],
    "dry_multiplier": [1e308],
    "dry_base": [1e308],
    "dynatemp_range": [5e-324, 1e308],
    "dynatemp_exponent": [0, 1e308],
    "smoothing_factor": [5e-324, 1e308],
    "smoothing_curve": [3],
    "top_n_sigma": [5e-324, 1e308],
    "top_k": [10**30],
    "top_p": [5e-324, 1 - 1e-16],
    "min_p": [5e-324],
    "typical_p": [5e-324, 1 - 1e-16],
    "tail_free_z": [5e-324, 1 - 1e-16],
    "top_a": [5e-324, 1],
    "epsilon_cutoff": [5e-324, 1],
    "eta_cutoff": [5e-324, 1],
    "xtc_probability": [1],
    "xtc_threshold": [0, 1],
    "mirostat": [1, 2],
    "mirostat_tau": [0, 1e308],
    "mirostat_eta": [1e308],
    "adaptive_target": [0, 1],
    "min_keep": [0, 10**30],
    "penalty_window": [10**30],
}


@pytest.mark.parametrize("cases", [600, pytest.param(20_000, marks=pytest.mark.sweep)])
def test_extreme_knobs_and_logits_still_give_a_distribution(cases):
    for seed in range(cases):
        rng = np.random.default_rng(seed)
        values = {name: options[rng.integers(len(options))] for name, options in EXTREMES.items() if rng.random() < 0.2}
        order = rng.permutation(Knobs(**values).steps).tolist()
        knobs, size = Knobs(**values, order=order, dry_sequence_breakers=[], seed=seed), rng.choice([4, 600])
        sampler = Sampler(knobs, size, [0, 1, 2] * 5)
        for _ in range(3):
            row = (rng.uniform(-1, 1, size) * rng.choice([0, 1e-44, 1e-30, 10, 1e30, 3.4e38])).astype(np.float32)
            row[3] = -np.inf
            shares = sampler.probabilities(row)
            assert shares.sum() == pytest.approx(1) and shares[3] == 0, knobs
            assert sampler.sample(row) != 3, knobs


@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-6])
def test_a_tiny_temperature_is_greedy(temperature):
    assert Sampler(Knobs(temperature=temperature, top_p=0.9), 5).sample(LOGITS[::-1]) == 4


def test_every_declared_step_has_its_reference():
    assert [name for name in STEPS if not hasattr(ReferenceSampler, name)] == []


def test_a_step_without_a_kernel_fails_on_import():
    with pytest.raises(NotImplementedError, match="top_h"):
        dispatcher([*OPS, "top_h"])
