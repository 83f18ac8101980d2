"""The sampler's sums have one order, so these bits hold wherever this runs. test_processors.py compiles for others."""

import hashlib

import numpy as np

from trimtab import Knobs, Sampler

SETTINGS = (  # Between them they take every sum over a row.
    {"top_p": 0.9},
    {"typical_p": 0.8, "top_n_sigma": 2.5},
    {"dynatemp_range": 0.5, "eta_cutoff": 1e-4},
    {"smoothing_factor": 0.3, "smoothing_curve": 1.5},
    {"mirostat": 2},
    {"adaptive_target": 0.3},
)


def test_tokens_and_probabilities_are_the_stored_ones():
    uniform = np.random.PCG64(0).random_raw((8, 5003)) / 2**64
    rows = (20 * uniform * uniform * uniform).astype(np.float32)
    hashed = hashlib.sha256()
    for settings in SETTINGS:
        sampler = Sampler(Knobs(seed=1, logprobs=0, **settings), rows.shape[1])
        for row in rows:
            hashed.update(sampler.probabilities(row).astype(np.float32).tobytes())
            drawn = sampler.draw(row)
            hashed.update(np.float32([drawn.token, drawn.logprobs.logprob]).tobytes())
    assert hashed.hexdigest()[:12] == "a7b3f77916a2"
