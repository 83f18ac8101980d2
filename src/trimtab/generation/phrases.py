"""Keeping banned phrases out of the text, however they are tokenized."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from trimtab.errors import SamplingError
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler
from trimtab.text.stops import Patterns

# Tokens that may be thrown away: this many, and two more for each token kept. Past that, only the token that
# completes a phrase is drawn again, which costs the engine nothing.
_ALLOWANCE = 64


@dataclass
class _Position:
    logits: Logits
    draw: Draw
    banned: list[int] = field(default_factory=list)
    pinned: bool = False  # No other token is allowed here.


class PhraseGuard:
    """Holds back tokens that may begin a phrase, each with its logits, so that it can be drawn again.

    A redraw meets the same noise, so it gives the runner-up: an exact draw from what is left, and repeatable.
    `visible` gives the text that each of the held tokens would show.
    """

    def __init__(self, phrases: Sequence[str], sampler: Sampler, visible: Callable[[list[int]], list[bytes]]) -> None:
        self._phrases = Patterns(phrase.encode() for phrase in phrases)
        self._sampler, self._visible = sampler, visible
        self._held: list[_Position] = []
        self._allowance = _ALLOWANCE

    @property
    def held(self) -> int:
        return len(self._held)

    def draw(self, logits: Logits) -> tuple[int, int]:
        """Returns how many earlier tokens were taken back, and the token that follows those that are left."""
        before = len(self._held)
        self._held.append(_Position(logits.copy(), self._sampler.draw(logits)))
        while True:
            text, ends = self._text()
            if not (matches := self._phrases.matches(text)):
                return before + 1 - len(self._held), self._held[-1].draw.token
            self._redraw(self._culprit(bisect_right(ends, matches[0][0])))

    def release(self, *, everything: bool = False) -> list[Draw]:
        """The tokens that no phrase can reach back to."""
        text, ends = self._text()
        count = len(ends) if everything else bisect_right(ends, self._phrases.safe_length(text))
        released, self._held = self._held[:count], self._held[count:]
        self._allowance += 2 * count
        return [position.draw for position in released]

    def _text(self) -> tuple[bytes, list[int]]:
        texts = self._visible([position.draw.token for position in self._held])
        return b"".join(texts), list(accumulate(map(len, texts)))

    def _culprit(self, first: int) -> int:
        """Where to draw again: as near the phrase's start as the other masks and the allowance permit."""
        last = len(self._held) - 1
        for index in range(max(first, last - self._allowance), last + 1):
            if not self._held[index].pinned:
                return index
        raise SamplingError("banned_phrases leave no token to draw")

    def _redraw(self, index: int) -> None:
        position = self._held[index]
        self._allowance -= len(self._held) - 1 - index
        self._sampler.rewind(len(self._held) - index)
        del self._held[index + 1 :]
        try:
            replacement = self._sampler.draw(position.logits, banned=[*position.banned, position.draw.token])
        except SamplingError:
            position.pinned = True
            self._sampler.draw(position.logits, banned=position.banned)  # The same token as before.
        else:
            position.banned.append(position.draw.token)
            position.draw = replacement
