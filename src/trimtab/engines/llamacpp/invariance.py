"""Whether logits really are the same to the bit, which depends on the kernels for this CPU and these weights."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.llamacpp.context import Context
from trimtab.engines.protocol import Run

_PROMPT = 10  # Tokens: past the eight rows at which kernels tend to change.
_CUTS = (0, 4, 6, 7, 8)
_SHARED_PASSES = 2
_REPLY = 3  # Tokens: rounding the activations can hide a difference in one.


def ignores_grouping(context: Context, vocab_size: int) -> bool:
    """Whether tokens give a prompt's logits when they come alone, in short runs, and among another slot's."""
    tokens = _spread(vocab_size)
    # Every row is an output, so that the last layers take the kernels for many tokens too.
    prefilled = context.evaluate([Run(0, 0, tokens, _PROMPT)])[0].copy()
    context.truncate(0, 0)
    rows = []
    for step, (start, end) in enumerate(pairwise(_CUTS)):
        runs = [Run(0, start, tokens[start:end], end - start)]
        if context.sequences > 1 and step < _SHARED_PASSES:  # Its cells come between the first slot's.
            runs.append(Run(1, step, tokens[-1:]))
        rows.append(context.evaluate(runs)[0].copy())
    for sequence in range(min(context.sequences, 2)):
        context.truncate(sequence, 0)
    return np.array_equal(prefilled[: _CUTS[-1]], np.concatenate(rows))


def ignores_chunks(context: Context, vocab_size: int) -> bool:
    """Whether a prompt's logits do not depend on how it is cut up."""

    def logits(*cuts: int) -> NDArray[np.float32]:
        tokens = _spread(vocab_size)
        runs = [Run(0, start, tokens[start:end]) for start, end in pairwise((0, *cuts, _PROMPT))]
        rows = [context.evaluate([run])[0].copy() for run in runs]
        context.truncate(0, 0)
        return rows[-1]

    return np.array_equal(logits(), logits(2))


def ignores_other_slots(context: Context, vocab_size: int) -> bool:
    """Whether a decoded token's logits are the same beside another's. Not so for unquantised weights, or IQ4_NL."""

    def logits(sequences: int) -> NDArray[np.float32]:
        for position in range(_REPLY):
            runs = [Run(sequence, position, [vocab_size // (position + 2)]) for sequence in range(sequences)]
            row: NDArray[np.float32] = context.evaluate(runs)[0].copy()
        for sequence in range(sequences):
            context.truncate(sequence, 0)
        return row

    return np.array_equal(logits(1), logits(2))


def _spread(vocab_size: int) -> list[int]:
    return [vocab_size * position // _PROMPT for position in range(_PROMPT)]
