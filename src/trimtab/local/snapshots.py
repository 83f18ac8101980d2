"""The latest traced positions, kept so that the playground can draw one again under other knobs.

Evaluating the text again would be slow, and on an engine that is not batch-invariant would give other probabilities.
"""

from __future__ import annotations

import hashlib
import threading
import zlib
from collections import OrderedDict

import numpy as np

from trimtab.core.callers import Caller
from trimtab.errors import RequestError
from trimtab.sampling.snapshot import DrawSnapshot

_MOST_BYTES = 2**28  # About 400 positions of a vocabulary of 150,000. None are used until a request asks for a trace.


class SnapshotStore:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._kept: OrderedDict[tuple[str, str, str], DrawSnapshot] = OrderedDict()
        self._room = most_bytes
        self._lock = threading.Lock()

    def keep(self, caller: Caller, snapshot: DrawSnapshot) -> str:
        """The name follows from the content, so a request that is repeated gets the same reply."""
        parts = [part.tobytes() if isinstance(part, np.ndarray) else part for part in snapshot[1:]]
        name = hashlib.blake2b(repr((zlib.crc32(snapshot.logits.data), parts)).encode(), digest_size=12).hexdigest()
        key = caller.tenant, caller.user, name
        with self._lock:
            if key not in self._kept:
                self._room -= _size(snapshot)
            self._kept[key] = snapshot
            self._kept.move_to_end(key)
            while self._room < 0:
                self._room += _size(self._kept.popitem(last=False)[1])
        return name

    def recall(self, caller: Caller, name: str) -> DrawSnapshot:
        key = caller.tenant, caller.user, name
        with self._lock:
            if key not in self._kept:
                message = "the server no longer remembers this position; send its request again"
                raise RequestError(message, param="moment", code="forgotten", status=410)
            self._kept.move_to_end(key)
            return self._kept[key]


def _size(snapshot: DrawSnapshot) -> int:
    return sum(part.nbytes for part in snapshot if isinstance(part, np.ndarray))
