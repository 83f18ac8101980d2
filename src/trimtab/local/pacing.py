"""How much other work a step may take on while somebody else's choice is decoding.

Every decoding choice waits for the whole step. So admissions and prefill get a fixed multiple of the time that a
step of decoding alone takes. Both that time and the cost of a prefilled token are measured, since they vary a
hundredfold with the model, the machine and the position in the context.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

from trimtab.local.engines.costs import EngineCosts

_EXTRA_PER_DECODE = 1.5  # Seconds of other work for each second of decoding.
_LEAST_EXTRA = 0.015  # Seconds. No reader notices a pause this short.
_LEAST_CHUNK = 3  # Tokens, so that a prompt always moves on.
_MEASURE_EVERY = 8  # After so many steps that were cut short, one only decodes, to time that afresh.
_FASTEST_FALL = 0.7  # A few tokens ride along almost free, which says little about many. So chunks grow gradually.


class Pacer:
    """A step is `begin`, then any admissions while `has_time`, then `grant` for each prompt, and `evaluating`."""

    def __init__(self, costs: EngineCosts, clock: Callable[[], float]) -> None:
        self._costs = costs
        self._clock = clock
        self._decode_times: deque[float] = deque(maxlen=5)
        self._token_seconds = 0.0  # What a token of the latest prefill cost,
        self._token_weight = 1.0  # and what `_weight` said of it.
        self._steps_cut_short = 0
        self.begin(shared=False)

    def begin(self, *, shared: bool) -> None:
        """`shared` is whether a choice is decoding that would wait for another call's work."""
        self.extra_seconds = max(_EXTRA_PER_DECODE * self._decode_seconds, _LEAST_EXTRA)
        self._deadline = self._clock() + self.extra_seconds if shared else math.inf
        measure_after = _MEASURE_EVERY if self._decode_times else 1
        self._decodes_only = shared and self._steps_cut_short >= measure_after
        self._granted: list[tuple[int, float]] = []  # Each chunk's tokens, and their weight.
        self._cut_short = False

    @property
    def has_time(self) -> bool:
        return not self._decodes_only and self._clock() < self._deadline

    def grant(self, wanted: int, position: int, *, scoring: bool, beside: int, whole: bool) -> int:
        """How many of the tokens from `position` on to prefill in this step, `beside` those that it already has.

        A chunk that must stay `whole` gets all or none.
        """
        if self._decodes_only:
            return 0
        weight = self._weight(position, scoring)
        token_seconds = self._predicted(weight)
        spare = max(self._deadline - self._clock(), 0)
        tokens = wanted
        if wanted * token_seconds > spare:
            self._cut_short = True
            affordable = int(spare / token_seconds)
            affordable -= (beside + affordable) % self._costs.row_group
            least = 0 if self._granted else _LEAST_CHUNK
            tokens = min(wanted, max(affordable, least))
        if tokens and whole:
            tokens = wanted
        if tokens:
            self._deadline -= tokens * token_seconds
            self._granted.append((tokens, weight))
        return tokens

    @contextmanager
    def evaluating(self, *, decodes: bool, drafts: bool) -> Iterator[None]:
        """Time the step's forward passes and its sampling. One that verifies drafts is no measure of a plain one."""
        began = self._clock()
        yield
        seconds = self._clock() - began
        if self._granted:
            self._learn_prefill(seconds - self._decode_seconds if decodes else seconds)
            if self._cut_short:
                self._steps_cut_short += 1
        elif decodes and not drafts:
            self._decode_times.append(seconds)
            self._steps_cut_short = 0

    @property
    def _decode_seconds(self) -> float:
        return median(self._decode_times) if self._decode_times else 0.0

    def _predicted(self, weight: float) -> float:
        """Never less than what was measured, since the weights are only a guess."""
        return self._token_seconds * max(weight / self._token_weight, 1)

    def _learn_prefill(self, seconds: float) -> None:
        tokens = sum(count for count, _ in self._granted)
        self._token_weight = sum(count * weight for count, weight in self._granted) / tokens
        self._token_seconds = max(seconds / tokens, _FASTEST_FALL * self._token_seconds)

    def _weight(self, position: int, scoring: bool) -> float:
        """For guessing one token's cost from another's."""
        weight = 1 + position / self._costs.doubling_position
        return weight * self._costs.scoring if scoring else weight
