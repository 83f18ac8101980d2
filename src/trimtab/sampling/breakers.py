"""Where DRY's sequence breakers fall in the history."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import KnobError, TrimtabWarning
from trimtab.knobs import Knobs
from trimtab.text.tokenizer import Tokenizer


class Breakers:
    """Text is matched as bytes, so a breaker counts however it was tokenized."""

    def __init__(self, knobs: Knobs, tokenizer: Tokenizer | None) -> None:
        self._runs = [list(breaker) for breaker in knobs.dry_sequence_breakers if not isinstance(breaker, str)]
        self._texts = [breaker.encode() for breaker in knobs.dry_sequence_breakers if isinstance(breaker, str)]
        self._tokenizer = tokenizer
        self._end = self._read = 0  # The history's length at the last breaker, and at the last look.
        self.tokens = {run[0] for run in self._runs if len(run) == 1}  # Whole breakers, which DRY never penalises.
        if tokenizer is not None:
            self.tokens.update(token for text in self._texts for token in tokenizer.containing(text))
            self._texts = [text for text in self._texts if len(text) > 1]
        elif self._texts:
            rule = "text breakers need the Sampler's tokenizer; or give runs of token ids, or []"
            if not knobs.is_off("dry_sequence_breakers"):
                raise KnobError([knobs.fault("dry_sequence_breakers", rule)])
            warnings.warn(f"DRY runs without its default breakers: {rule}", TrimtabWarning, stacklevel=3)

    def distance(self, history: NDArray[np.int32]) -> int:
        """How many tokens have come since the last breaker."""
        if self.tokens or self._runs or self._texts:
            lengths = range(len(history), self._read, -1)
            self._end = next((length for length in lengths if self._ends_with_breaker(history[:length])), self._end)
        self._read = len(history)
        return len(history) - self._end

    def rewind(self, length: int) -> None:
        self._end, self._read = (self._end, min(self._read, length)) if self._end <= length else (0, 0)

    def _ends_with_breaker(self, history: NDArray[np.int32]) -> bool:
        if int(history[-1]) in self.tokens or any(history[-len(run) :].tolist() == run for run in self._runs):
            return True
        if self._tokenizer is None:
            return False
        pieces = self._tokenizer.pieces
        for text in self._texts:
            before = b"".join(pieces[token] for token in history[-len(text) : -1])
            if text in before[-(len(text) - 1) :] + pieces[history[-1]]:
                return True
        return False
