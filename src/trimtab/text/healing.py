"""Token healing: finding the end of a prompt that a longer token might have covered."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property

from trimtab.text.tokenizer import Tokenizer

_LOOK_BACK = 4


class Healer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(
            piece for token, piece in enumerate(self._tokenizer.pieces) if token not in self._tokenizer.special
        )

    def split(self, tokens: Sequence[int], markers: Collection[int] = ()) -> tuple[list[int], str]:
        """The tokens to keep, and the text that the model must then write again. No marker is taken back."""
        pieces, tail, best = self._tokenizer.pieces, b"", (list(tokens), "")
        wanted = False
        for kept in range(len(tokens) - 1, max(len(tokens) - 1 - _LOOK_BACK, 0), -1):
            token = tokens[kept]
            if token in self._tokenizer.special or token in markers:
                break
            tail = pieces[token] + tail
            wanted = wanted or any(self._extends(tail[start:]) for start in range(len(pieces[token])))
            if wanted and tail.decode(errors="ignore").encode() == tail:  # Only whole characters can be rewritten.
                best, wanted = (list(tokens[:kept]), tail.decode()), False
        return best

    def _extends(self, text: bytes) -> bool:
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
