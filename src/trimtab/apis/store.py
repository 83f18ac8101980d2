"""Where a server keeps replies for later requests to refer to."""

from __future__ import annotations

import json
import sys
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from trimtab.core.callers import Caller


@dataclass(frozen=True)
class Store:
    """One caller's part of the storage. Another's ids are not found in it."""

    storage: Storage
    caller: Caller
    any_user: bool = False  # Whether it reaches what the tenant's other end users have stored.

    def put(self, key: str, value: object) -> bool:
        """Returns whether it fits at all."""
        return self.storage.put(self._place(key), [self.caller.user, value])

    def get(self, key: str) -> Any:
        """None, if it is gone."""
        user, value = self.storage.get(self._place(key)) or (None, None)
        return value if self.any_user or user == self.caller.user else None

    def delete(self, key: str) -> None:
        if self.get(key) is not None:
            self.storage.delete(self._place(key))

    def _place(self, key: str) -> str:
        return f"{self.caller.tenant}/{key}"


class Storage:
    """JSON values by id, in memory. Past `most_bytes`, those that were used longest ago go."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._held_bytes = 0
        self._texts: OrderedDict[str, str] = OrderedDict()  # As text, whose size is known and which nobody can change.
        self._lock = threading.Lock()

    def put(self, key: str, value: object) -> bool:
        text = json.dumps(value, separators=(",", ":"))
        if _size(key, text) > self._most_bytes:
            return False
        with self._lock:
            self._drop(key)
            self._texts[key] = text
            self._held_bytes += _size(key, text)
            while self._held_bytes > self._most_bytes:
                self._drop(next(iter(self._texts)))
        return True

    def get(self, key: str) -> Any:
        with self._lock:
            if key not in self._texts:
                return None
            self._texts.move_to_end(key)
            text = self._texts[key]
        return json.loads(text)

    def delete(self, key: str) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if key in self._texts:
            self._held_bytes -= _size(key, self._texts.pop(key))


def _size(key: str, text: str) -> int:
    return sys.getsizeof(key) + sys.getsizeof(text)
