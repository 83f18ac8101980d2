"""Seeded random rows and knobs, and whether a constraint takes a text."""

import numpy as np

from trimtab import Knobs, Sampler, SamplingError
from trimtab.knobs.steps import DEFAULT_ORDER

ROW_KINDS = ("peaked", "flat", "tied", "masked")
# Around the kernels' block sizes, and past the size at which they probe a row before they read it.
SIZES = (1, 2, 3, 17, 63, 64, 65, 255, 256, 257, 700, 2048, 5003, 9000, 20_000)


def random_row(rng, kind, size):
    if kind == "masked":
        row = random_row(rng, rng.choice(ROW_KINDS[:3]), size)
        run = rng.choice([1, 100])
        gone = np.repeat(rng.random(size) > rng.choice([0.002, 0.1, 0.9]), run)[:size]
        gone[rng.integers(size)] = False
        return np.where(gone, np.float32(-np.inf), row)
    row = rng.normal(rng.choice([-20, 0, 5]), {"peaked": 2.5, "flat": 0.3, "tied": 1.0}[kind], size)
    if kind == "peaked":
        row[rng.integers(min(size, rng.choice([50, size])), size=8)] += rng.uniform(5, 15, 8)
    if kind == "tied":
        row = np.round(row) * rng.choice([0, 0.5, 2], p=[0.1, 0.45, 0.45])
    return row.astype(np.float32)


def random_knobs(rng, size):
    def pick(*options):
        return options[rng.integers(len(options))]

    def ids(most):
        return rng.integers(min(size, pick(8, size)), size=rng.integers(1, most + 1)).tolist()

    uniform = rng.uniform
    groups = [
        {"top_k": pick(1, 2, 5, 40, 300, 3000, size, 10**12)},
        {"top_p": pick(uniform(0.01, 1), uniform(0.9, 1), 1e-9)},
        {"min_p": pick(uniform(0, 1), uniform(0, 0.01), 1.0)},
        {"typical_p": uniform(0.01, 1)},
        {"tail_free_z": pick(uniform(0.01, 1), uniform(0.9, 1))},
        {"top_n_sigma": uniform(0, 5)},
        {"top_a": uniform(0, 1)},
        {"epsilon_cutoff": 10 ** uniform(-6, 0)},
        {"eta_cutoff": 10 ** uniform(-6, 0)},
        {"xtc_probability": uniform(0.3, 1), "xtc_threshold": pick(uniform(0, 0.6), uniform(0, 0.01))},
        {"min_keep": pick(0, 2, 7, 500)},
        {"dynatemp_range": uniform(0, 1), "dynatemp_exponent": uniform(0, 2)},
        {"smoothing_factor": uniform(0.05, 2), "smoothing_curve": pick(1.0, uniform(1, 3))},
        {"mirostat": pick(1, 2), "mirostat_tau": uniform(0, 8), "mirostat_eta": uniform(0, 1)},
        {"adaptive_target": uniform(0, 1), "adaptive_decay": uniform(0, 0.99)},
        {"repetition_penalty": uniform(0.5, 2)},
        {"frequency_penalty": uniform(-2, 2), "presence_penalty": uniform(-2, 2)},
        {
            "dry_multiplier": uniform(0, 3),
            "dry_base": pick(1.0, 1.75, uniform(1, 4)),
            "dry_allowed_length": pick(1, 2, 3),
            "dry_penalty_last_n": pick(0, 5, 20, 100),
            "dry_sequence_breakers": [ids(2) for _ in range(pick(0, 1, 2))],
        },
        {"logit_bias": {token: uniform(-10, 15) for token in ids(6)}},
        {"protected_tokens": ids(3)},
        {"banned_tokens": ids(5)},
        {"allowed_tokens": ids(pick(5, size))},
        {"no_repeat_ngram_size": pick(1, 2, 3)},
        {"min_output_tokens": 2, "stop_token_ids": ids(2), "ignore_eos": pick(True, False)},
    ]
    share = pick(0.05, 0.15, 0.4)
    chosen = {name: value for group in groups if rng.random() < share for name, value in group.items()}
    if "allowed_tokens" in chosen:  # Knobs refuses an allow-list that is all banned.
        chosen["banned_tokens"] = sorted({*chosen.get("banned_tokens", ())} - {chosen["allowed_tokens"][0]})
    return Knobs(
        **chosen,
        temperature=pick(1.0, uniform(0.2, 1), uniform(0.2, 1), uniform(1, 3), uniform(1, 3), 0.0),
        order=rng.permutation(DEFAULT_ORDER)[: pick(0, 4, len(DEFAULT_ORDER))].tolist(),
        penalize_prompt=pick(True, False),
        count_prompt=pick(True, False),
        penalty_window=pick(0, 1, 3, 20, 100),
        seed=int(rng.integers(-(2**63), 2**63)),
    )


def random_prompt(rng, size):
    """From few tokens, so that it repeats itself."""
    return rng.integers(min(size, rng.choice([2, 8, 300])), size=rng.integers(rng.choice([40, 40, 300]))).tolist()


def accepts(knobs, tokenizer, text):
    sampler = Sampler(knobs, tokenizer=tokenizer)
    try:
        for token in (*tokenizer.encode(text), *tokenizer.end_tokens):
            sampler.accept(token)
    except SamplingError:
        return False
    return True
