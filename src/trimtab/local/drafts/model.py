"""A small model that drafts by drawing with the request's own knobs and noise, and so tends to draw alike."""

from __future__ import annotations

import time
from collections import OrderedDict, deque
from statistics import median_low

import numpy as np

from trimtab.errors import RequestError, SamplingError
from trimtab.local.cache_identity import CacheIdentity
from trimtab.local.engines.protocol import Engine, Run
from trimtab.local.slots import common_length
from trimtab.sampling.sampler import Sampler

_MOST_PADDING = 256  # Models of one family pad the same vocabulary to different sizes.


class DraftModel:
    """It has a slot for each that can be busy in the model that it drafts for, and keeps no idle ones."""

    def __init__(self, engine: Engine, target: Engine) -> None:
        _check_fits(engine, target)
        self._engine = engine
        self._held: list[list[int]] = [[] for _ in range(engine.slots)]
        self._identities = [CacheIdentity()] * engine.slots
        self._lent: OrderedDict[int, int] = OrderedDict()  # Its slots by the target's, the stalest first.
        self._timings: deque[float] = deque(maxlen=9)
        self._known = min(len(engine.tokenizer), len(target.tokenizer))
        self._logits = np.full(len(target.tokenizer), -np.inf, np.float32)

    @property
    def context(self) -> int:
        """So that its pool never runs out."""
        return min(self._engine.context, self._engine.cells // self._engine.slots)

    @property
    def token_seconds(self) -> float:
        return median_low(self._timings) if self._timings else 0.0

    def draft(self, target: int, text: list[int], identity: CacheIdentity, sampler: Sampler, count: int) -> list[int]:
        """Up to `count` tokens after `text`. None while it catches up on a long one, a chunk at each call."""
        engine = self._engine
        if max(text) >= self._known:
            return []
        slot = self._slot_for(target)
        allowed = self._identities[slot].shared_length(identity)
        held = engine.truncate(slot, min(common_length(self._held[slot], text), allowed, len(text) - 1))
        self._identities[slot] = identity
        self._held[slot] = text[:held]
        if len(text) - held > engine.chunk:
            self._evaluate(slot, text[held : held + engine.chunk])
            return []
        draft: list[int] = []
        pending = text[held:]
        while len(draft) < count and not sampler.finished:
            began = time.perf_counter()
            self._evaluate(slot, pending)
            try:
                drawn = sampler.sample(self._logits)
                following = [drawn, *accept_forced(sampler)]
            except SamplingError:  # If the request is at fault, its own draw will say so.
                break
            if len(pending) == 1 or not self._timings:
                self._timings.append((time.perf_counter() - began) / len(pending))
            pending = following
            draft += following
        return draft[:count]

    def _slot_for(self, target: int) -> int:
        if target not in self._lent:
            is_full = len(self._lent) == self._engine.slots
            self._lent[target] = self._lent.popitem(last=False)[1] if is_full else len(self._lent)
        self._lent.move_to_end(target)
        return self._lent[target]

    def _evaluate(self, slot: int, tokens: list[int]) -> None:
        [rows] = self._engine.evaluate([Run(slot, len(self._held[slot]), tokens)])
        self._held[slot] += tokens
        self._logits[: self._known] = rows[-1, : self._known]


def accept_forced(sampler: Sampler) -> list[int]:
    """The tokens that the constraint now dictates. In a draft they are certain."""
    forced = sampler.forced_tokens()
    for token in forced:
        sampler.accept(token)
    return forced


def _check_fits(engine: Engine, target: Engine) -> None:
    ours = engine.tokenizer
    theirs = target.tokenizer
    ordinary = set(range(min(len(ours), len(theirs)) - _MOST_PADDING)).difference(ours.special, theirs.special)
    differs = any(ours.pieces[token] != theirs.pieces[token] for token in ordinary)
    if differs or abs(len(ours) - len(theirs)) > _MOST_PADDING:
        raise RequestError("the draft model has another vocabulary; choose one of the same family", param="draft")
    if not engine.runtime.rewinds:
        raise RequestError("the draft model's cache cannot rewind, as a wrong draft needs", param="draft")
    if engine.slots < target.slots:
        raise RequestError(f"the draft model needs {target.slots} slots, like the model itself", param="draft")
