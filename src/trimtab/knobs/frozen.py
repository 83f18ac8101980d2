"""JSON-like data that cannot change, so that `Knobs` is frozen all the way down."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn


class FrozenDict(dict[Any, Any]):
    """A dict, so that it still turns into JSON."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("knobs are frozen")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def freeze(value: Any, depth: int) -> Any:
    """A frozen copy. Raises RecursionError past `depth` levels of lists and dicts."""
    if not isinstance(value, dict | list):
        return value
    if depth == 0:
        raise RecursionError
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item, depth - 1) for key, item in value.items()})
    return tuple(freeze(item, depth - 1) for item in value)


def thaw(value: Any) -> Any:
    """Plain lists, dicts and Python numbers, from frozen data, other collections, NumPy values or tensors."""
    if value is None or type(value) in (int, float, str, bool):
        return value
    if hasattr(type(value), "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key.item() if hasattr(type(key), "item") else key: thaw(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(thaw, value), key=repr)  # A set's own order changes from run to run.
    return list(map(thaw, value)) if isinstance(value, list | tuple | range) else value
