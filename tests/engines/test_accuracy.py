"""With our kernels, a trained model is no further from its float32 checkpoint than with a stock llama.cpp's."""

import subprocess
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from bench.models import GRANITE, trained_model
from tests.conftest import SMOL
from tests.engines.groupings import prefilled
from tests.gateway.peers import _installed
from trimtab.local.engines import open_engine
from trimtab.local.engines.protocol import EngineOptions

pytestmark = pytest.mark.trained
TEXT = Path(__file__).parents[2] / "LICENSE"
SIZE, CHUNKS = 128, 8
SCORED = slice(SIZE // 2, -1)  # Of each chunk, as llama-perplexity has it.
LEAST_LOGPROB = -12  # Its file has no logprob that is 16 under the best, so rarer tokens are left out for both.


def stock_logprobs(model, file):
    """The chunks' tokens too. A row is a scale and an offset, and then a 16-bit number for each token."""
    command = [_installed("llama.cpp", "llama-perplexity"), "--model", model, "--file", TEXT, "--threads", 1]
    command += ["--ctx-size", SIZE, "--chunks", CHUNKS, "--kl-divergence-base", file]
    command += ["--ubatch-size", 16]  # This build gives larger passes to a BLAS, in floats, which a stock one lacks.
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    _, vocab_size, _, *tokens = np.fromfile(file, np.int32, 3 + SIZE * CHUNKS, offset=8).tolist()
    row = np.dtype([("scale", "f4"), ("offset", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
    rows = np.fromfile(file, row, offset=20 + 4 * len(tokens))
    return tuple(tokens), rows["scale"][:, None] * rows["steps"][:, :vocab_size] + rows["offset"][:, None]


def logits_of(model, tokens, **options):
    with closing(open_engine(str(model), EngineOptions(slots=1, context=2 * SIZE, threads=1, **options))) as engine:
        chunks = np.reshape(tokens, (CHUNKS, SIZE)).tolist()
        return np.concatenate([prefilled(engine, chunk)[SCORED] for chunk in chunks])


@cache
def checkpoint_logits(repo, tokens):
    return logits_of(repo, tokens, engine="transformers", dtype="float32", repeatable=False)


def divergences(expected, logits):
    found = []
    for theirs, ours in zip(expected, logits, strict=True):
        common = log_softmax(theirs) > LEAST_LOGPROB
        theirs, ours = (log_softmax(row[common].astype(np.float64)) for row in (theirs, ours))
        found.append(np.exp(theirs) @ (theirs - ours))
    return np.array(found)


@pytest.mark.parametrize(("repo", "kind"), [(SMOL, "F16"), (SMOL, "Q8_0"), (SMOL, "Q4_0"), (GRANITE, "Q4_K_M")])
def test_the_divergence_is_no_more_than_a_stock_builds(tmp_path, repo, kind):
    """Both round their inputs to bytes, each by its own chance. So the bound is two standard errors."""
    model = trained_model(repo, kind)
    tokens, logprobs = stock_logprobs(model, tmp_path / "logprobs")
    stock, ours = (divergences(checkpoint_logits(repo, tokens), each) for each in (logprobs, logits_of(model, tokens)))
    error = np.std(ours - stock) / np.sqrt(len(ours))
    print(f"{repo}:{kind}: KL {ours.mean():.3g}, and stock {stock.mean():.3g}; the gap's error is {error:.2g}")
    assert ours.mean() <= stock.mean() + 2 * error
