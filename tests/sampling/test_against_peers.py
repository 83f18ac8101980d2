"""Distributions on real logits against llama.cpp's samplers and transformers' processors."""

import itertools
from contextlib import closing

import numpy as np
import pytest
import torch

from tests.conftest import SMOL
from tests.sampling.peers import LlamaChain, transformers_processors
from tests.sampling.real import real_rows
from trimtab import Knobs, Sampler
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.sampling.reference import softmax

BOTH = [
    {"logit_bias": {260: 3.0, 28: -4.0}},
    {"repetition_penalty": 1.3},
    {"temperature": 0.6},
    {"top_k": 40},
    {"top_k": 1000},
    {"top_p": 0.9},
    {"top_p": 0.1, "min_keep": 6},
    {"min_p": 0.05},
    {"min_p": 0.9, "min_keep": 6},
    {"typical_p": 0.7},
    {"typical_p": 0.1, "min_keep": 6},
]
LLAMACPP = [
    {"repetition_penalty": 1.2, "frequency_penalty": 0.4, "presence_penalty": 0.7, "penalty_window": 16},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1},
    {"dry_multiplier": 2.0, "dry_base": 1.2, "dry_penalty_last_n": 14},
    {"dry_multiplier": 0.8, "dry_sequence_breakers": ["nodded, and"]},
    {"top_n_sigma": 1.5},
    {"xtc_probability": 1.0, "xtc_threshold": 0.03},
    {"xtc_probability": 1.0, "xtc_threshold": 0.03, "top_k": 5, "min_keep": 4},
    {"temperature": 0.9, "dynatemp_range": 0.6, "dynatemp_exponent": 0.7},
    Knobs.preset("llamacpp").to_dict(),
]
FEEDBACK = [
    {"mirostat": 1, "mirostat_tau": 2.5, "mirostat_eta": 0.8},
    {"mirostat": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.8},
    {"adaptive_target": 0.3, "adaptive_decay": 0.5, "min_p": 0.05},
]
TRANSFORMERS = [
    {"epsilon_cutoff": 0.003},
    {"eta_cutoff": 0.003},
    {"eta_cutoff": 0.5, "min_keep": 6},
    {"no_repeat_ngram_size": 3},
    {"banned_tokens": [260, 28]},
    {"allowed_tokens": [260, 28, 30, 4000]},
    {"min_output_tokens": 3},
    {"repetition_penalty": 1.1, "temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.9},
]


@pytest.fixture(scope="module")
def positions(smol):
    """Prompts and the logits that follow them, among them the middle of a repeated sentence."""
    tokens, rows = real_rows(smol.engine)
    repeating = max(at for at in range(len(tokens)) if smol.tokenizer.decode(tokens[at : at + 1]) == " ship")
    return [(tokens[: at + 1], rows[at]) for at in (*range(2, len(tokens), 11), repeating)]


@pytest.fixture(scope="module")
def vocab(smol):
    with closing(Weights(gguf_for(SMOL), vocab_only=True)) as weights:
        yield llama.llama_model_get_vocab(weights.handle)


def same(shares, their_logits):
    theirs = softmax(np.asarray(their_logits, float))
    as_many = np.count_nonzero(shares) == pytest.approx(np.count_nonzero(theirs), rel=0.01)
    return as_many and np.abs(shares - theirs).sum() < 1e-3


@pytest.mark.parametrize("values", BOTH + LLAMACPP, ids=str)
def test_llamacpp_gives_the_same_distribution(smol, vocab, positions, values):
    knobs = Knobs(**values).replace(count_prompt=True)
    for prompt, row in positions:
        chain = LlamaChain(knobs, len(row), prompt, vocab=vocab)
        chain.fill(row)
        chain.sample()
        # Its float32 sum drops the least weights, so its top-p is a little narrower than asked.
        near = [knobs, *([knobs.replace(top_p=knobs.top_p * 0.9995)] if "top_p" in values else [])]
        samplers = (Sampler(each, prompt=prompt, tokenizer=smol.tokenizer) for each in near)
        assert any(same(sampler.probabilities(row), chain.logits()) for sampler in samplers)


def test_llamacpps_infill_keeps_the_same_tokens(smol, vocab, positions):
    knobs, compared = Knobs(top_k=40, order=["top_k", "infill"]), 0
    for _, row in positions:
        chain = LlamaChain(knobs, len(row), vocab=vocab)
        chain.fill(row)
        chain.sample()
        theirs = np.flatnonzero(chain.logits() > -np.inf).tolist()
        if set(theirs) <= set(np.argsort(-row)[:40]):  # Otherwise it has brought back an end token.
            assert np.flatnonzero(Sampler(knobs, tokenizer=smol.tokenizer).probabilities(row)).tolist() == theirs
            compared += 1
    assert compared >= len(positions) / 2


@pytest.mark.parametrize("values", FEEDBACK, ids=str)
def test_llamacpp_learns_the_same_from_a_draw(positions, values):
    for (_, first), (_, second) in itertools.pairwise(positions):
        chain = LlamaChain(Knobs(**values), len(first))
        chain.fill(first)
        token = chain.sample()
        assert same(Sampler(Knobs(**values), len(first)).probabilities(first), chain.logits())
        samplers = (Sampler(Knobs(**values, seed=seed), len(first)) for seed in range(2000))
        sampler = next(sampler for sampler in samplers if sampler.sample(first) == token)
        chain.fill(second)
        chain.sample()
        assert same(sampler.probabilities(second), chain.logits())


@pytest.mark.parametrize("values", BOTH + TRANSFORMERS, ids=str)
def test_transformers_gives_the_same_distribution(positions, values):
    knobs = Knobs(**values)
    for prompt, row in positions:
        theirs = transformers_processors(knobs, len(prompt), 30)(torch.tensor([prompt]), torch.tensor(row[None]))
        assert same(Sampler(knobs, len(row), prompt, end_tokens=[30]).probabilities(row), theirs[0].numpy())
