"""Log probabilities of a token and its best alternatives, without a sort or a softmax of the whole row."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trimtab.sampling import native
from trimtab.sampling.kernels import entries


class Logprobs(NamedTuple):
    """A token's log probability, and the best tokens with theirs, best first."""

    logprob: float
    top: tuple[tuple[int, float], ...]


def raw_logprobs(logits: native.Logits, token: int, count: int) -> Logprobs:
    """From a row that `native.as_row` has checked, as the model gave it."""
    space = native.workspace(len(logits))
    if code := entries.load_row(space.address, logits):
        raise native.failure(code)
    return logprobs_in(space, token, count)


def logprobs_in(space: native.Workspace, token: int, count: int) -> Logprobs:
    """From the candidates that the last kernel left in a workspace."""
    if not 0 <= token < (space.vocab_size if space.fields["listed"] else space.fields["count"]):
        raise ValueError(f"token {token} is not in the vocabulary")
    logprob, log_mass = entries.summarise(space.address, token, count)
    kept = space.fields["count"]
    top = float(space.fields["top"])
    scale = float(space.fields["scale"])
    ids = space.arrays["ids"].view(np.int32)[:kept].tolist()
    logits = space.arrays["own"][:kept].tolist()
    ranked = sorted(zip(ids, logits, strict=True), key=lambda entry: -entry[1])[:count]
    return Logprobs(logprob, tuple((other, (logit - top) * scale - log_mass) for other, logit in ranked))
