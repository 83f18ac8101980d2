"""Whether passes of its own give a sequence the same logits, to the bit, whatever the other slots hold.

They may not where slots share one cache: the order of a sum can then follow the cells that a sequence happens to get.
"""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trimtab.core.models import Runtime
from trimtab.local.engines.protocol import Engine, Run

_REPLY = 4  # Tokens: rounding the activations can hide a difference in one.
_log = logging.getLogger(__name__)


def with_isolation_tried(engine: Engine, prompt_length: int, remedy: str) -> Runtime:
    """The runtime of an empty engine whose logits depend on the batch. `remedy` is for one on which isolation fails."""
    length = min(prompt_length, engine.context - _REPLY)
    if np.array_equal(_logits(engine, length, crowded=False), _logits(engine, length, crowded=engine.slots > 1)):
        return replace(engine.runtime, repeatability="isolated")
    why = f"this engine's logits depend on other requests, even in a pass of their own; {remedy}"
    _log.warning("A seed may not give the same text, since %s.", why)
    return replace(engine.runtime, why_unrepeatable=why)


def _logits(engine: Engine, length: int, *, crowded: bool) -> NDArray[np.float32]:
    """In a crowd, the prompt comes after another's, and the reply fills the room that that one leaves."""
    total = length + _REPLY
    tokens = [len(engine.tokenizer) * position // total for position in range(total)]
    slot = int(crowded)
    if crowded:
        engine.evaluate([Run(0, 0, tokens[1:length])])
    rows = [engine.evaluate([Run(slot, 0, tokens[:length])])[0].copy()]
    if crowded:
        engine.truncate(0, 0)
    for step, token in enumerate(tokens[length:]):
        if crowded:
            engine.evaluate([Run(0, step, [token])])
        rows.append(engine.evaluate([Run(slot, length + step, [token])])[0].copy())
    for each in {0, slot}:
        engine.truncate(each, 0)
    return np.concatenate(rows)
