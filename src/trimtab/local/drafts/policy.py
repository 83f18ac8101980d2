"""How many tokens to draft: as many as give the most tokens a second, by the measured cost of a pass."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from trimtab.local.engines.costs import EngineCosts

_WORTH_IT = 1.04  # The least gain for which to draft, since both the costs and the chances are estimates.
_MOST_DELAY = 2.5  # Times a plain pass. A choice waits for the drafts of the others.
_KEPT = 5  # Timings of each size.
# A size that goes unused is forgotten, and so gets another try: after this many passes, times the square of the number
# of its timings. One timing may have been a hiccup.
_PASSES_TRUSTED = 20
_SEARCH_SHARE = 0.02  # Of the passes' time, for searches that find nothing worth drafting.
_LONGEST_REST = 128  # Passes without a search, and passes whose share may be saved up.


class Offer(NamedTuple):
    """What one choice could draft."""

    chances: Sequence[float]  # For each token, that it and all before it are right.
    token_seconds: float = 0.0  # What drafting each costs.


class PassCosts:
    """Recent seconds for a pass that decodes in some number of slots, by its rows."""

    def __init__(self, stated: EngineCosts) -> None:
        self.row_group = stated.row_group
        self._row_cost = stated.row
        self._timings: dict[int, deque[float]] = {}
        self._trusted_until: dict[int, int] = {}
        self._passes = 0

    def record(self, rows: int, seconds: float) -> None:
        self._passes += 1
        timings = self._timings.setdefault(rows, deque(maxlen=_KEPT))
        timings.append(seconds)
        self._trusted_until[rows] = self._passes + _PASSES_TRUSTED * len(timings) ** 2
        for stale in [size for size, until in self._trusted_until.items() if until < self._passes]:
            del self._timings[stale], self._trusted_until[stale]

    def seconds(self, rows: int) -> float:
        """A size that has not been timed is scaled from the nearest that has."""
        if rows in self._timings:
            return median_low(self._timings[rows])
        if not self._timings:
            return self._guessed(rows)
        nearest = min(self._timings, key=lambda size: abs(math.log(size / rows)))
        return self.seconds(nearest) * self._guessed(rows) / self._guessed(nearest)

    def _guessed(self, rows: int) -> float:
        return 1 + self._row_cost * (rows - 1)


class SearchBudget:
    """Looking for drafts may take a small share of the time, and all the time that drafts save.

    Beside a CPU's pass a search costs nothing to speak of. With many streams on a GPU, it can cost more than the pass.
    """

    def __init__(self) -> None:
        self._seconds = 0.0

    @property
    def allows_search(self) -> bool:
        return self._seconds >= 0

    def earn(self, pass_seconds: float) -> None:
        share = _SEARCH_SHARE * pass_seconds
        most = _LONGEST_REST * share
        self._seconds = min(max(self._seconds, -most) + share, most)

    def record(self, *, spent: float, saved: float) -> None:
        self._seconds += saved - spent


def seconds_saved(offers: Sequence[Offer], lengths: Sequence[int], rows: int, costs: PassCosts) -> float:
    """By drafts of these lengths, to be expected."""
    tokens = sum(sum(offer.chances[:length]) for offer, length in zip(offers, lengths, strict=True))
    return (1 + tokens / len(offers)) * costs.seconds(rows) - costs.seconds(rows + sum(lengths))


def draft_lengths(offers: Sequence[Offer], rows: int, most_rows: int, costs: PassCosts) -> list[int]:
    """How much of each offer to add to a pass that has `rows` already. The likeliest tokens go first."""
    ranked = sorted([(-chance, index) for index, offer in enumerate(offers) for chance in offer.chances])
    del ranked[max(most_rows - rows, 0) :]
    plain_seconds = costs.seconds(rows)
    tokens = float(len(offers))
    drafting_seconds = 0.0
    best_rate = _WORTH_IT * tokens / plain_seconds
    best_count = 0
    for count, (negated_chance, index) in enumerate(ranked, 1):
        tokens -= negated_chance
        drafting_seconds += offers[index].token_seconds
        size = rows + count
        if size > costs.row_group and size % costs.row_group:
            if count < len(ranked):  # Trying only whole groups also leaves few sizes to measure.
                continue
            size += -size % costs.row_group  # Rows that are left over cost about as much as a whole group.
        seconds = costs.seconds(size) + drafting_seconds
        if len(offers) > 1 and seconds > _MOST_DELAY * plain_seconds:
            break
        if tokens / seconds > best_rate:
            best_rate = tokens / seconds
            best_count = count
    chosen = [index for _, index in ranked[:best_count]]
    return [chosen.count(index) for index in range(len(offers))]
