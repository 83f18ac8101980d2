"""Guessing the next tokens by finding the latest ones in texts that are at hand."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_GRAMS = (1, 2, 3, 6)  # The lengths that are looked for.
_CONTEXT = 16  # Tokens that are compared.
_MOST_TOKENS = 2**14  # A corpus keeps at least the last so many, and at most twice as many.
_SETTLED = 8  # A match this long is followed without looking for a better one.

# After an edit, a copy tends to go on near where it stopped.
_COPYING = 6  # A match this long counts as a copy.
_NEAR = 48  # Tokens, both in the corpus and in the output.
_NEAR_BONUS = 3  # Added to the length of a match that is near.

# The chance that a match of each length, or more, guesses the next token. A choice starts from these, and learns.
_PRIOR = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.75, 8: 0.85, 12: 0.9, 16: 0.93}
_LENGTHS = list(_PRIOR)
_PRIOR_WEIGHT = 6  # In guesses.
_DECAY = 0.97


class Corpus:
    """Tokens, also as a string with a character for each. Searching that is quicker than keeping an index."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.tokens: list[int] = []
        self._text = ""
        self.extend(tokens[-2 * _MOST_TOKENS :])

    def extend(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) > 2 * _MOST_TOKENS:
            tokens = [*self.tokens, *tokens][-_MOST_TOKENS:]
            self.tokens = []  # A new list, since matches hold positions in the old one.
            self._text = ""
        self.tokens += tokens
        self._text += _as_text(tokens)

    def find(self, recent: tuple[int, ...], grams: list[str]) -> Match | None:
        """Where the longest of the `grams` last had a successor. None comes later than a shorter one does."""
        end = 0
        for gram in grams:
            start = self._text.rfind(gram, 0, end or -1)
            if start < 0:
                break
            end = start + len(gram)
        return Match(self.tokens, end, _matching(self.tokens, end, recent)) if end else None


class Match(NamedTuple):
    """The `length` tokens before `position` are the latest ones."""

    tokens: list[int]
    position: int
    length: int

    @property
    def guess(self) -> int | None:
        return self.tokens[self.position] if self.position < len(self.tokens) else None


class Cursor(NamedTuple):
    """Where the output stands in the corpora. It is never changed, so a draft can run ahead of it."""

    recent: tuple[int, ...]
    match: Match | None = None
    stopped: Match | None = None  # The copy that was last broken off,
    since: int = 0  # so many tokens ago.


class Lookup:
    """One choice's guesses. It scores each against the token that came, whether or not that was drafted."""

    def __init__(self, prompt: Corpus, replies: Corpus, prediction: Corpus) -> None:
        self._output = Corpus()
        self._corpora = [prediction, self._output, prompt, replies]  # The first wins a tie.
        predicted = Match(prediction.tokens, 0, _CONTEXT) if prediction.tokens else None
        self.cursor = Cursor(tuple(prompt.tokens[-_CONTEXT:]), predicted)
        self._acceptance = [Acceptance(prior) for prior in _PRIOR.values()]

    def follow(self, tokens: list[int]) -> None:
        """Past a wrong guess, as after a rest, only the last token is looked up: a search for each would cost more."""
        for count, token in enumerate(tokens, 1):
            if not self._step(token) and (rest := tokens[count:]):
                *skipped, last = rest
                self._skip(skipped)
                self._step(last)
                return

    def acceptance(self, match: Match) -> Acceptance:
        return self._acceptance[bisect_right(_LENGTHS, match.length) - 1]

    def after(self, cursor: Cursor, token: int) -> Cursor:
        recent = (*cursor.recent[1 - _CONTEXT :], token)
        _, match, stopped, since = cursor
        candidates: list[Match | None] = []
        if match and match.guess == token:
            longer = Match(match.tokens, match.position + 1, match.length + 1)
            if longer.length >= _SETTLED and longer.guess is not None:
                return Cursor(recent, longer)
            candidates.append(longer)
        elif match and match.length >= _COPYING:
            stopped = match
            since = 0
            candidates.append(Match(match.tokens, match.position + 1, _NEAR_BONUS))  # One token has replaced another.
        if stopped and since < _NEAR:
            candidates += _near(stopped, recent)
        grams = grams_of(recent)
        candidates += [corpus.find(recent, grams) for corpus in self._corpora]
        usable = [candidate for candidate in candidates if candidate and candidate.guess is not None]
        return Cursor(recent, max(usable, key=lambda match: match.length, default=None), stopped, since + 1)

    def _step(self, token: int) -> bool:
        """Returns whether it was the guess."""
        match = self.cursor.match
        is_right = match is not None and match.guess == token
        if match:
            self.acceptance(match).record(is_right)
        self._output.extend([token])
        self.cursor = self.after(self.cursor, token)
        return is_right

    def _skip(self, tokens: list[int]) -> None:
        if tokens:
            recent, _, stopped, since = self.cursor
            self._output.extend(tokens)
            self.cursor = Cursor((*recent, *tokens)[-_CONTEXT:], None, stopped, since + len(tokens))


class Acceptance:
    """The share of recent guesses that were right."""

    def __init__(self, prior: float) -> None:
        self._right = prior * _PRIOR_WEIGHT
        self._tried = float(_PRIOR_WEIGHT)

    @property
    def chance(self) -> float:
        return self._right / self._tried

    def record(self, share_right: float) -> None:
        self._right = self._right * _DECAY + share_right
        self._tried = self._tried * _DECAY + 1


def grams_of(recent: tuple[int, ...]) -> list[str]:
    text = _as_text(recent[-_GRAMS[-1] :])
    return [text[-size:] for size in _GRAMS]


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def _near(stopped: Match, recent: tuple[int, ...]) -> Iterator[Match]:
    tokens = stopped.tokens
    for end, token in enumerate(tokens[stopped.position : stopped.position + _NEAR], stopped.position + 1):
        if token == recent[-1]:
            yield Match(tokens, end, _matching(tokens, end, recent) + _NEAR_BONUS)


def _matching(tokens: list[int], end: int, recent: tuple[int, ...]) -> int:
    """How many of the tokens before `end` are the latest ones."""
    most = min(end, len(recent))
    return next((length for length in range(most) if tokens[end - 1 - length] != recent[-1 - length]), most)
