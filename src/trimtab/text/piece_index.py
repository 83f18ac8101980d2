"""Finding the tokens that hold some text, without reading the whole vocabulary each time."""

from __future__ import annotations

import numpy as np

from trimtab.text.tokenizer import Tokenizer

_GAP = b"\xff"  # In no UTF-8 text.
_KEY = 8  # Bytes, which compare as one integer.


class PieceIndex:
    """All ordinary pieces in one string, each after a gap, with its positions sorted by the bytes that start there."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [_GAP if token in tokenizer.special else _GAP + piece for token, piece in enumerate(tokenizer.pieces)]
        self._joined = b"".join(pieces)
        self._ends = np.cumsum(list(map(len, pieces)))
        keys = np.ndarray(len(self._joined), ">u8", self._joined + _GAP * _KEY, strides=(1,)).astype(np.uint64)
        self._positions = keys.argsort()
        self._keys = keys[self._positions]

    def holding(self, text: bytes) -> list[int]:
        low, high = (np.uint64(int.from_bytes(text[:_KEY].ljust(_KEY, fill))) for fill in (b"\0", b"\xff"))
        near = self._positions[self._keys.searchsorted(low) : self._keys.searchsorted(high, "right")]
        starts = [start for start in near.tolist() if self._joined.startswith(text, start)]
        tokens: list[int] = self._ends.searchsorted(starts, "right").tolist()
        return tokens

    def starting_with(self, text: bytes) -> list[int]:
        return self.holding(_GAP + text)
