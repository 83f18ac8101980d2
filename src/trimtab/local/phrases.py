"""Keeping banned phrases out of the text, however they are tokenized."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from trimtab.errors import SamplingError
from trimtab.local.guard import Guard, Held
from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler
from trimtab.text.piece_index import PieceIndex
from trimtab.text.stops import Patterns

# Tokens that may be thrown away: this many, and two more for each token kept. Past that, only the token that
# completes a phrase is drawn again, which costs the engine nothing.
_ALLOWANCE = 64
_MOST_HELD = 32  # Each keeps a row of logits.
_ONE_BY_ONE = 8  # Redraws at one position, after which every token that completes a phrase is banned at once.


class Phrases:
    """One stage's phrases, which its choices share."""

    def __init__(self, phrases: Sequence[str], index: PieceIndex) -> None:
        encoded = {phrase.encode() for phrase in phrases}  # A short one is in much of the vocabulary.
        self.patterns = Patterns(encoded)
        self._index = index
        self._holding = {token for phrase in encoded for token in index.holding(phrase)}

    def completing(self, text: bytes) -> set[int]:
        """The ordinary tokens that would complete a phrase, coming after `text`."""
        return self._holding.union(*map(self._index.starting_with, self.patterns.rests(text)))


@dataclass
class _Position(Held):
    logits: Logits
    edits: Sequence[Edit]  # The caller's.
    banned: list[int] = field(default_factory=list)
    first_viable: list[int] | None = None  # What was banned when a draw first completed no phrase by itself.
    pinned: bool = False  # There is no other token to try.


class PhraseGuard(Guard[_Position]):
    """Holds back tokens that may begin a phrase, each with its logits, so that it can be drawn again.

    A redraw meets the same noise, so it gives the runner-up: an exact draw from what is left, and repeatable.
    `visible` gives the text that each of the held tokens would show.
    """

    def __init__(
        self, phrases: Phrases, sampler: Sampler, tokens: list[int], visible: Callable[[list[int]], list[bytes]]
    ) -> None:
        super().__init__(sampler, tokens)
        self._phrases = phrases
        self._visible = visible
        self._before = b""  # The end of the released text. After a redraw, it may begin a phrase after all.
        self._allowance = _ALLOWANCE

    def draw(self, logits: Logits, edits: Sequence[Edit]) -> bool:
        self._hold(_Position(self._sampler.draw(logits, edits=edits), logits.copy(), edits))
        while True:
            text, ends = self._text()
            if (match := next(self._phrases.patterns.matches(text, ends[-2]), None)) is None:
                last = self._held[-1]
                last.first_viable = last.banned if last.first_viable is None else last.first_viable
                return True
            index = self._culprit(max(bisect_right(ends, match[0]) - 1, 0))
            self._redraw(index, text[: ends[index]])

    def release(self, *, everything: bool) -> list[Draw]:
        patterns = self._phrases.patterns
        text, ends = self._text()
        safe = len(text) if everything else patterns.safe_length(text)
        count = max(bisect_right(ends, safe) - 1, len(self._held) - _MOST_HELD, 0)
        self._before = text[: ends[count]][-patterns.longest :]
        self._allowance += 2 * count
        return self._let_go(count)

    def _text(self) -> tuple[bytes, list[int]]:
        """With where the released text ends in it, and then where each held token does."""
        texts = [self._before, *self._visible([position.draw.token for position in self._held])]
        return b"".join(texts), list(accumulate(map(len, texts)))

    def _culprit(self, first: int) -> int:
        """Where to draw again: as near the phrase's start as the other masks and the allowance permit."""
        last = len(self._held) - 1
        for index in range(max(first, last - self._allowance), last + 1):
            if not self._held[index].pinned:
                return index
        raise SamplingError("banned_phrases leave no token to draw")

    def _redraw(self, index: int, text_before: bytes) -> None:
        position = self._held[index]
        self._allowance -= len(self._held) - 1 - index
        self._take_back_to(index)
        banned = [*position.banned, position.draw.token]
        if len(banned) >= _ONE_BY_ONE:
            banned = list(self._phrases.completing(text_before).union(banned))
        try:
            position.draw = self._draw_without(position, banned)
            position.banned = banned
        except SamplingError:  # Go back to an earlier token, so that a later one has to give way.
            banned = position.banned if position.first_viable is None else position.first_viable
            position.draw = self._draw_without(position, banned)
            position.pinned = True
        self._hold(position)

    def _draw_without(self, position: _Position, banned: list[int]) -> Draw:
        return self._sampler.draw(position.logits, edits=[*position.edits, Edit("banned_phrases", banned)])
