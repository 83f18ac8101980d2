"""Whether logits really are the same to the bit, which depends on the kernels for this CPU and these weights."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.llamacpp.context import Context
from trimtab.engines.protocol import Run

_TILES = "GGML_CPU_TILED_MM"
_PROMPT = 10  # Tokens: past the eight rows at which kernels tend to change.
_REPLY = 3  # Tokens: rounding the activations can hide a difference in one.


@contextmanager
def without_tiles() -> Iterator[None]:
    """K-quants switch to a tiled kernel from eight rows up. ggml reads this variable once, at its first product."""
    if _TILES in os.environ:
        yield
        return
    os.environ[_TILES] = "0"
    try:
        yield
    finally:
        del os.environ[_TILES]


def ignores_chunks(context: Context, vocab_size: int) -> bool:
    """Whether a prompt's logits do not depend on how it is cut up."""

    def logits(*cuts: int) -> NDArray[np.float32]:
        tokens = [vocab_size * position // _PROMPT for position in range(_PROMPT)]
        runs = [Run(0, start, tokens[start:end]) for start, end in pairwise((0, *cuts, _PROMPT))]
        rows = [context.evaluate([run])[0].copy() for run in runs]
        context.truncate(0, 0)
        return rows[-1]

    return np.array_equal(logits(), logits(2))


def ignores_company(context: Context, vocab_size: int) -> bool:
    """Whether a decoded token's logits are the same beside another's. Not so for unquantised weights, or IQ4_NL."""

    def logits(sequences: int) -> NDArray[np.float32]:
        for position in range(_REPLY):
            runs = [Run(sequence, position, [vocab_size // (position + 2)]) for sequence in range(sequences)]
            row: NDArray[np.float32] = context.evaluate(runs)[0].copy()
        for sequence in range(sequences):
            context.truncate(sequence, 0)
        return row

    return np.array_equal(logits(1), logits(2))
