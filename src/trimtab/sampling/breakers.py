"""Where DRY's sequence breakers fall in the history."""

from __future__ import annotations

import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import KnobError, TrimtabWarning
from trimtab.knobs import Knobs
from trimtab.text.tokenizer import Tokenizer

Given = tuple[str | tuple[int, ...], ...]
_CACHED_LISTS = 8  # For each tokenizer, since a program makes a sampler for each sequence.


class Breakers:
    """Text is matched as bytes, so a breaker counts however it was tokenized. Any number of samplers can share it."""

    def __init__(self, pieces: Sequence[bytes], given: Given) -> None:
        self._pieces = pieces
        texts = [breaker.encode() for breaker in given if isinstance(breaker, str)] if pieces else []
        runs = [breaker for breaker in given if not isinstance(breaker, str)]
        # The tokens that hold a whole breaker, which DRY never penalises.
        self._tokens = frozenset([*(run[0] for run in runs if len(run) == 1), *_tokens_holding(texts, pieces)])
        self.ids = np.array(sorted(self._tokens), np.int32)
        # The breakers that may span tokens.
        self._texts = [text for text in texts if len(text) > 1]
        self._runs = [_spelt(run) for run in runs if len(run) > 1]
        self._longest = max(map(len, [*self._texts, *self._runs]), default=0)

    def __deepcopy__(self, memo: object) -> Breakers:
        return self

    def last_end(self, history: NDArray[np.int32], since: int) -> int:
        """The length of the history at its last breaker. If that is not past `since`, any length that is not."""
        end = len(history)
        while end > since and history.item(end - 1) not in self._tokens:
            end -= 1
        end = end if end > since else 0
        if not self._longest:
            return end
        start = max(max(end, since) - self._longest, 0)
        recent = history[start:].tolist()
        found = max(self._last_run_end(recent), self._last_text_end(recent))
        return max(end, start + found) if found else end

    def _last_run_end(self, tokens: list[int]) -> int:
        spelt = _spelt(tokens) if self._runs else ""
        return max((at + len(run) for run in self._runs if (at := spelt.rfind(run)) >= 0), default=0)

    def _last_text_end(self, tokens: list[int]) -> int:
        pieces = [self._pieces[token] for token in tokens] if self._texts else []
        joined = b"".join(pieces)
        end = max((at + len(text) for text in self._texts if (at := joined.rfind(text)) >= 0), default=0)
        return bisect_left(list(accumulate(map(len, pieces), initial=0)), end) if end else 0


class BreakerTracker:
    """One sequence's last breaker. Each token of the history is looked at about once."""

    def __init__(self, breakers: Breakers) -> None:
        self._breakers = breakers
        self._end = 0  # The history's length at the last breaker,
        self._read = 0  # and when it was last looked at.

    def distance(self, history: NDArray[np.int32]) -> int:
        """How many tokens have come since the last breaker."""
        if len(history) > self._read:
            self._end = max(self._end, self._breakers.last_end(history, self._read))
            self._read = len(history)
        return len(history) - self._end

    def rewind(self, length: int) -> None:
        self._read = min(self._read, length)
        if self._end > length:
            self._end = 0
            self._read = 0


def breakers_of(knobs: Knobs, tokenizer: Tokenizer | None) -> Breakers:
    given = knobs.dry_sequence_breakers
    if tokenizer is not None:
        if tokenizer not in _MAKERS:
            _MAKERS[tokenizer] = lru_cache(_CACHED_LISTS)(partial(Breakers, tokenizer.pieces))
        return _MAKERS[tokenizer](given)
    if any(isinstance(breaker, str) for breaker in given):
        rule = "text breakers need the Sampler's tokenizer; or give runs of token ids, or []"
        if not knobs.is_off("dry_sequence_breakers"):
            raise KnobError([knobs.fault("dry_sequence_breakers", rule)])
        warnings.warn(f"DRY runs without its default breakers: {rule}", TrimtabWarning, stacklevel=4)
    return Breakers((), given)


def _tokens_holding(texts: list[bytes], pieces: Sequence[bytes]) -> list[int]:
    """In one pass over the vocabulary, however many the texts."""
    longest = max(map(len, pieces), default=0)
    fitting = [re.escape(text) for text in texts if len(text) <= longest]
    if not fitting:
        return []
    search = re.compile(b"|".join(fitting)).search
    return [token for token, piece in enumerate(pieces) if search(piece)]


def _spelt(tokens: Sequence[int]) -> str:
    """A character for each token, so that a run can be found by a search for text."""
    return "".join(map(chr, tokens))


_MAKERS: WeakKeyDictionary[Tokenizer, Callable[[Given], Breakers]] = WeakKeyDictionary()
