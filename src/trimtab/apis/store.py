"""Where a server keeps replies for later requests to refer to."""

from __future__ import annotations

import json
import sys
import threading
from dataclasses import dataclass
from typing import Any

from cachetools import LRUCache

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
        # Each is kept as text, which nobody can change, and with its size, which counts its key too.
        self._entries = LRUCache[str, tuple[str, int]](most_bytes, getsizeof=lambda entry: entry[1])
        self._lock = threading.Lock()

    def put(self, key: str, value: object) -> bool:
        text = json.dumps(value, separators=(",", ":"))
        size = sys.getsizeof(key) + sys.getsizeof(text)
        if size > self._entries.maxsize:
            return False
        with self._lock:
            self._entries[key] = text, size
        return True

    def get(self, key: str) -> Any:
        with self._lock:
            entry = self._entries.get(key)
        return entry and json.loads(entry[0])

    def delete(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)
