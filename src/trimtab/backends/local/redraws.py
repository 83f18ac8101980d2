"""Keeping an output to the schema keywords that its grammar leaves out, by drawing a value again when it fails.

The tokens that have been tried form a tree. The token that closed a failed value is banned at its place in the tree,
and the tokens that led to it are discouraged, more so at each failure. So the next try changes where the model was
least sure, no text is tried twice, and a value with few possibilities is searched to the end. The noise stays the
same, so a seed repeats.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab.constraints.grammar import Grammar
from trimtab.constraints.schemas.watching import Violation, Watcher
from trimtab.errors import BadLogitsError, SamplingError
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler

if TYPE_CHECKING:
    from trimtab.backends.local.phrases import Phrases

# The bound on work: so many draws, and so many more for each token of the longest text that was reached.
_FREE_DRAWS = 512
_DRAWS_PER_TOKEN = 8
_FIRST_PENALTY = 4.0  # On a token's logit. It doubles with each failure, so that it soon outweighs any bias.
_MOST_DOUBLINGS = 60
# After so many failures of one value, go one place further back. Past the last, go further at each failure.
_WIDEN_AFTER = (4, 16, 24, 32)


@dataclass
class _Place:
    """One position after one particular text, with what has been tried there."""

    banned: list[int] = field(default_factory=list)
    failures: Counter[int] = field(default_factory=Counter)
    following: dict[int, _Place] = field(default_factory=dict)

    @property
    def penalties(self) -> dict[int, float]:
        return {token: _FIRST_PENALTY * 2 ** min(count - 1, _MOST_DOUBLINGS) for token, count in self.failures.items()}


@dataclass
class _Held:
    place: _Place
    draw: Draw
    start: int  # Of its bytes in the text.


class SchemaGuard:
    """Holds back the tokens of a value until it has passed. It keeps `phrases` out too, since it owns the rewinds."""

    def __init__(self, grammar: Grammar, sampler: Sampler, ends: Sequence[int], phrases: Phrases | None) -> None:
        assert grammar.watchlist is not None
        self._watchlist = grammar.watchlist
        self._pieces = grammar.tokenizer.pieces
        self._healed = grammar.healed
        self._sampler = sampler
        self._ends = frozenset(ends)
        self._phrases = phrases
        self._text = grammar.opening
        self._watcher = Watcher(self._watchlist)
        self._held: list[_Held] = []
        self._place = _Place()  # Of the next token.
        self._first_logits: Logits | None = None
        self._released = 0
        self._failures: Counter[int] = Counter()  # By where the value starts.
        self._last_violation = "no token can follow"
        self._draws = 0
        self._longest = 0

    @property
    def held(self) -> int:
        return len(self._held)

    def draw(self, logits: Logits, banned: Sequence[int]) -> tuple[int, int | None]:
        """Returns how many earlier tokens were taken back, and the token that follows those that are left.

        A long value's logits would take too much memory to keep. So the token is None when the caller has to
        evaluate the last token that is left again, and come back with its logits.
        """
        before = len(self._held)
        if self._first_logits is None:
            self._first_logits = logits.copy()  # No token of ours comes before it.
        while True:
            position = len(self._held)
            if (token := self._try(logits, banned)) is not None:
                return before - position, token
            if self._released + len(self._held) == 0:
                logits = self._first_logits
            elif len(self._held) < position:
                return before - len(self._held), None

    def release(self, *, everything: bool = False) -> list[Draw]:
        """The tokens that no check can reach back to."""
        count = len(self._held)
        if not everything and (held_from := self._held_from()) is not None:
            count = self._index_at(held_from)
        released = self._held[:count]
        del self._held[:count]
        self._released += count
        return [held.draw for held in released]

    @property
    def _output(self) -> bytes:
        return self._text[self._healed :]

    def _held_from(self) -> int | None:
        starts = [self._watcher.held_from]
        if self._phrases and (safe := self._phrases.patterns.safe_length(self._output)) < len(self._output):
            starts.append(safe)
        return min((start for start in starts if start is not None), default=None)

    def _index_at(self, offset: int) -> int:
        """Of the held token that has this byte of the output, or else of the first."""
        return max(bisect_right(self._held, offset + self._healed, key=lambda held: held.start) - 1, 0)

    def _try(self, logits: Logits, banned: Sequence[int]) -> int | None:
        """Draw a token and hold it; or take tokens back and return None."""
        self._draws += 1
        if self._draws > _FREE_DRAWS + _DRAWS_PER_TOKEN * self._longest:
            raise self._no_way()
        place = self._place
        banned = [*banned, *place.banned, *(self._phrases.completing(self._output) if self._phrases else ())]
        try:
            draw = self._sampler.draw(logits, banned=banned, penalties=place.penalties)
        except SamplingError as error:
            if isinstance(error, BadLogitsError) or not (self._held or self._failures):
                raise
            self._leave_dead_end()
            return None
        self._held.append(_Held(place, draw, len(self._text)))
        self._place = place.following.setdefault(draw.token, _Place())
        self._longest = max(self._longest, self._released + len(self._held))
        is_end = draw.token in self._ends
        if not is_end:
            self._text += self._pieces[draw.token]
        if violation := self._watcher.read(self._output, final=is_end or self._sampler.finished):
            self._fail(violation)
            return None
        return draw.token

    def _fail(self, violation: Violation) -> None:
        self._last_violation = violation.description
        earlier_failures = self._failures[violation.start]
        self._failures[violation.start] += 1
        reach = bisect_right(_WIDEN_AFTER, earlier_failures) + max(earlier_failures - _WIDEN_AFTER[-1], 0)
        first = self._index_at(violation.retry_from[min(reach, len(violation.retry_from) - 1)])
        for held in self._held[first:-1]:
            held.place.failures[held.draw.token] += 1
        self._ban_last()
        self._take_back_to(first)

    def _leave_dead_end(self) -> None:
        if not self._held:
            raise self._no_way()
        self._ban_last()
        self._take_back_to(len(self._held) - 1)

    def _ban_last(self) -> None:
        last = self._held[-1]
        last.place.banned.append(last.draw.token)

    def _take_back_to(self, index: int) -> None:
        first_dropped = self._held[index]
        self._sampler.rewind(len(self._held) - index)
        del self._held[index:]
        self._place = first_dropped.place
        self._text = self._text[: first_dropped.start]
        self._watcher = Watcher(self._watchlist, trusted=len(self._output))
        self._watcher.read(self._output)

    def _no_way(self) -> SamplingError:
        return SamplingError(f"no output was found that satisfies the schema: {self._last_violation}")
