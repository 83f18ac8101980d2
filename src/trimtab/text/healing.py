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

    def loose_end(self, tokens: Sequence[int], markers: Collection[int] = ()) -> list[int]:
        """The last tokens, whose text the model should write again. No marker is among them."""
        pieces = self._tokenizer.pieces
        loose: list[int] = []
        tail = b""
        is_extensible = False
        for count, token in enumerate(reversed(tokens[-_LOOK_BACK:]), 1):
            if token in self._tokenizer.special or token in markers:
                break
            tail = pieces[token] + tail
            is_extensible = is_extensible or any(self._extends(tail[start:]) for start in range(len(pieces[token])))
            if is_extensible and tail.decode(errors="ignore").encode() == tail:  # Only whole characters will do.
                loose = list(tokens[-count:])
                is_extensible = False
        return loose

    def _extends(self, text: bytes) -> bool:
        index = bisect_right(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)
