"""Real rows of logits at any vocabulary size, and the three samplers that are timed on them."""

import re
import statistics
import time
from functools import cache

import numpy as np

from tests.conftest import SMOL
from tests.sampling.peers import LlamaChain, transformers_processors
from tests.sampling.real import real_rows
from trimtab import Sampler
from trimtab.local.engines import open_engine
from trimtab.local.engines.protocol import EngineOptions

KINDS = ("peaked", "flat", "masked")
ROWS = 8  # Of each kind.
WIDE = 151_936
# What grammars allow inside a JSON string, in a phrase, in a word and in a number.
MASKS = (rb'[^"\\\x00-\x1f]+"?', rb"[a-z ]+", rb"[A-Za-z]+", rb"[0-9.,}]+")


@cache
def recorded():
    """SmolLM2's tokenizer, and rows by kind: from its surest third, from its least sure, and under masks."""
    engine = open_engine(SMOL, EngineOptions(context=512, slots=1, threads=1))
    tokenizer, rows = engine.tokenizer, real_rows(engine)[1]
    engine.close()
    by_mass = rows[np.argsort(np.exp(rows - rows.max(axis=1, keepdims=True)).sum(axis=1))]
    peaked, middle, flat = (part[np.linspace(0, len(part) - 1, ROWS, dtype=int)] for part in np.array_split(by_mass, 3))
    allowed = np.array([[bool(re.fullmatch(mask, piece)) for piece in tokenizer.pieces] for mask in MASKS])
    masked = np.where(np.tile(allowed, (ROWS // len(MASKS), 1)), middle, np.float32(-np.inf))
    return tokenizer, dict(zip(KINDS, (peaked, flat, masked), strict=True))


@cache
def rows_of(size, kinds=KINDS):
    """Wider rows are filled by resampling all but the 1,000 best logits, with a jitter so that they do not tie."""
    rng, widened = np.random.default_rng(0), []
    for row in np.concatenate([recorded()[1][kind] for kind in kinds]):
        extra = rng.choice(np.sort(row)[:-1000], size - len(row)) + rng.normal(0, 0.01, size - len(row))
        widened.append(np.concatenate([row, extra.astype(np.float32)]))
    return np.array(widened)


def timed(prepare, call, rows, seconds=0.1):
    """Microseconds for `call`: the mean over the rows, in the median of several passes. `prepare` is not timed."""
    passes, deadline = [], time.perf_counter() + seconds
    while len(passes) < 3 or (time.perf_counter() < deadline and len(passes) < 21):
        total = 0
        for row in rows:
            prepare(row)
            began = time.perf_counter_ns()
            call()
            total += time.perf_counter_ns() - began
        passes.append(total / len(rows) / 1000)
    return statistics.median(passes)


def time_on_row(function, rows):
    """Each row has just been written, as it has after a forward pass."""
    buffer = np.empty_like(rows[0])
    return timed(lambda row: np.copyto(buffer, row), lambda: function(buffer), rows)


def time_trimtab(knobs, rows, prompt=()):
    return time_on_row(Sampler(knobs.replace(seed=0), rows.shape[1], prompt).sample, rows)


def time_llamacpp(knobs, rows, prompt=()):
    """Filling its array of candidates is not counted."""
    chain = LlamaChain(knobs, rows.shape[1], prompt)
    return timed(chain.fill, chain.sample, rows)


def time_transformers(knobs, rows):
    import torch

    torch.set_num_threads(1)
    processors, ids = transformers_processors(knobs), torch.zeros((1, 1), dtype=torch.long)

    def sample(row):
        scores = processors(ids, torch.from_numpy(row)[None])
        return int(torch.multinomial(scores.softmax(-1), 1) if knobs.temperature else scores.argmax(-1))

    return time_on_row(sample, rows)
