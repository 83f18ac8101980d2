"""The two commonest calls of an engine."""

import numpy as np

from trimtab.local.engines.protocol import Run


def prefill(engine, slot, start, tokens, *, every_row=False):
    return engine.evaluate([Run(slot, start, tokens, len(tokens) if every_row else 1)])[0]


def decode(engine, steps):
    """One token for each of some slots, as (slot, position, token). Returns a row for each."""
    return np.concatenate(engine.evaluate([Run(slot, position, [token]) for slot, position, token in steps]))
