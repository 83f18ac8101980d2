"""Doing work on a large knob once, although a call's many prompts each have their own `Knobs`.

Those all hold the very same frozen values, so a value's identity serves as a key, which costs nothing to hash.
A string keeps its hash, so it is its own key.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedWork(Generic[T]):
    """The results for the last few sets of values. It does without cachetools, which would slow `import trimtab`."""

    def __init__(self, size: int = 8) -> None:
        self._size = size
        # Each entry holds its values, so that no others can take their identities.
        self._recent: OrderedDict[tuple[int | str, ...], tuple[T, Sequence[object]]] = OrderedDict()
        self._lock = threading.Lock()

    def result(self, values: Sequence[object], work: Callable[[], T]) -> T:
        """What `work` returns, which must depend on nothing but `values`."""
        key = tuple(value if isinstance(value, str) else id(value) for value in values)
        with self._lock:
            if key in self._recent:
                self._recent.move_to_end(key)
                return self._recent[key][0]
        result = work()
        with self._lock:
            self._recent[key] = (result, values)
            if len(self._recent) > self._size:
                self._recent.popitem(last=False)
        return result
