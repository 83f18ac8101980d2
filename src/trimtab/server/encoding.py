"""Writing a large reply as JSON, a piece at a time.

One call of the JSON encoder holds the GIL throughout, and so stops every stream: for more than a second, at the
largest reply that the limits allow.
"""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.apis.reply import compact, encoded

_PIECE_BYTES = 2**16  # About a millisecond of encoding.


def encode_in_pieces(value: object) -> bytes:
    """The same bytes as `encoded(compact(value))`, for a value whose keys are strings or integers."""
    if isinstance(value, dict):
        members = [b"".join((encoded(compact(str(key))), b":", encode_in_pieces(item))) for key, item in value.items()]
        return _enclosed(b"{", members, b"}")
    if isinstance(value, list | tuple):
        return _enclosed(b"[", _slices(value), b"]")
    return encoded(compact(value))


def _slices(items: Sequence[object]) -> list[bytes]:
    """Each slice is sized by how long the last came out. An item that goes alone may be large, and is split in turn."""
    pieces = []
    start = 0
    count = 1
    while start < len(items):
        piece = encode_in_pieces(items[start]) if count == 1 else encoded(compact(items[start : start + count]))[1:-1]
        pieces.append(piece)
        start += count
        fitting = count * _PIECE_BYTES // len(piece)
        count = max(min(fitting, 2 * count), 1)
    return pieces


def _enclosed(opening: bytes, pieces: list[bytes], closing: bytes) -> bytes:
    return b"".join((opening, b",".join(pieces), closing))  # Unlike `+`, a large join lets go of the GIL.
