"""The latest traced positions, kept so that the playground can draw one again under other knobs.

Evaluating the text again would be slow, and on an engine that is not batch-invariant would give other probabilities.
"""

from __future__ import annotations

import hashlib
import threading
import zlib
from collections import OrderedDict

import numpy as np

from trimtab.errors import RequestError
from trimtab.sampling.moment import Moment

_MOST_BYTES = 2**28  # About 400 positions of a vocabulary of 150,000. None are used until a request asks for a trace.


class Moments:
    def __init__(self, most_bytes: int = _MOST_BYTES) -> None:
        self._kept: OrderedDict[str, Moment] = OrderedDict()
        self._room = most_bytes
        self._lock = threading.Lock()

    def keep(self, moment: Moment) -> str:
        """The name follows from the content, so a request that is repeated gets the same reply."""
        parts = [part.tobytes() if isinstance(part, np.ndarray) else part for part in moment[1:]]
        name = hashlib.blake2b(repr((zlib.crc32(moment.logits.data), parts)).encode(), digest_size=12).hexdigest()
        with self._lock:
            if name not in self._kept:
                self._room -= _size(moment)
            self._kept[name] = moment
            self._kept.move_to_end(name)
            while self._room < 0:
                self._room += _size(self._kept.popitem(last=False)[1])
        return name

    def recall(self, name: str) -> Moment:
        with self._lock:
            if name not in self._kept:
                message = "the server no longer remembers this position; send its request again"
                raise RequestError(message, param="moment", code="forgotten", status=410)
            self._kept.move_to_end(name)
            return self._kept[name]


def _size(moment: Moment) -> int:
    return sum(part.nbytes for part in moment if isinstance(part, np.ndarray))
