"""The latest traced positions, kept so that the playground can draw one again under other knobs.

Evaluating the text again would be slow, and on an engine that is not batch-invariant would give other probabilities.
"""

from __future__ import annotations

import hashlib
import threading
import zlib

import numpy as np
from cachetools import LRUCache

from trimtab.core.callers import Caller
from trimtab.errors import RequestError
from trimtab.sampling.sampler import DrawSnapshot

_MOST_BYTES = 2**28  # About 400 positions of a vocabulary of 150,000. None are used until a request asks for a trace.


class SnapshotStore:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._kept = LRUCache[tuple[str, str, str], DrawSnapshot](most_bytes, getsizeof=_size)
        self._lock = threading.Lock()

    def keep(self, caller: Caller, snapshot: DrawSnapshot) -> str:
        """The name follows from the content, so a request that is repeated gets the same reply."""
        parts = [part.tobytes() if isinstance(part, np.ndarray) else part for part in snapshot[1:]]
        name = hashlib.blake2b(repr((zlib.crc32(snapshot.logits.data), parts)).encode(), digest_size=12).hexdigest()
        with self._lock:
            self._kept[caller.tenant, caller.user, name] = snapshot
        return name

    def recall(self, caller: Caller, name: str) -> DrawSnapshot:
        with self._lock:
            snapshot = self._kept.get((caller.tenant, caller.user, name))
        if snapshot is None:
            message = "the server no longer remembers this position; send its request again"
            raise RequestError(message, param="moment", code="forgotten", status=410)
        return snapshot


def _size(snapshot: DrawSnapshot) -> int:
    return sum(part.nbytes for part in snapshot if isinstance(part, np.ndarray))
