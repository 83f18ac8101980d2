"""Whether logits really are the same to the bit, which depends on the kernels for this CPU and these weights."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from trimtab.local.engines.llamacpp.context import Context
from trimtab.local.engines.protocol import Run

_PROMPT = 10  # Tokens: past the eight rows at which kernels tend to change.
_CUTS = (0, 4, 6, 7, 8)
_SHARED_PASSES = 2


def ignores_grouping(context: Context, vocab_size: int) -> bool:
    """Whether tokens give a prompt's logits when they come alone, in short runs, and among another slot's."""
    tokens = [vocab_size * position // _PROMPT for position in range(_PROMPT)]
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
