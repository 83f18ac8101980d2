"""`Body`: the fields of a request that are not knobs, read with strict types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, overload

from trimtab.errors import bad_field

T = TypeVar("T")
_WORDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}
# The keys that an object may hold, each with the shape of its own value, or None where that is free.
Shape: TypeAlias = Mapping[str, "Shape | None"]


def shape(*free: str, **nested: Shape) -> Shape:
    return {**dict.fromkeys(free), **nested}


class Body:
    """Remembers which fields were taken, so that the dialect reads all the rest and nothing goes unnoticed."""

    def __init__(self, fields: Mapping[str, Any], where: str = "") -> None:
        self.fields, self._where = fields, where
        self.warnings: list[str] = []
        self._taken: set[str] = set()
        self._inner: dict[str, Body] = {}
        self._strays: dict[str, Any] = {}

    def raw(self, name: str, known: Shape | None = None) -> Any:
        """A field that the caller checks. Keys within it that are not `known` count as unread."""
        self._taken.add(name)
        return self.peek(name, known)

    def peek(self, name: str, known: Shape | None = None) -> Any:
        """As `raw`, but the field itself stays unread."""
        value = self.fields.get(name)
        if known is not None:
            self._strays.update(_strays(value, known, self._where + name))
        return value

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type[T], default: T | None = None) -> T | None:
        return default if self.raw(name) is None else self.require(name, kind)

    def require(self, name: str, kind: type[T]) -> T:
        value = self.raw(name)
        if type(value) is not kind:
            raise bad_field(self._where + name, value, f"must be {_WORDS[kind]}")
        return value

    def count(self, name: str, least: int = 0) -> int | None:
        """An integer of 64 bits at most."""
        value = self.take(name, int)
        if value is not None and not least <= value < 2**63:
            raise bad_field(self._where + name, value, f"must be a 64-bit integer ≥ {least}")
        return value

    def inner(self, name: str) -> Body:
        if name not in self._inner:
            self._inner[name] = Body(self.take(name, dict, {}), f"{self._where}{name}.")
        return self._inner[name]

    def unread(self) -> dict[str, Any]:
        """Every field that was not taken and is not null, at any depth, by its dotted path."""
        own = {self._where + key: value for key, value in self.fields.items() if key not in self._taken}
        fields = {key: value for key, value in (own | self._strays).items() if value is not None}
        for inner in self._inner.values():
            fields |= inner.unread()
        return fields

    def names(self) -> list[str]:
        """The fields that were asked for, whether or not they are there."""
        return [*self._taken, *(name for inner in self._inner.values() for name in inner.names())]


def _strays(value: object, known: Shape, where: str) -> Iterator[tuple[str, object]]:
    """The items of a list share one path, so a key that every message holds is named once."""
    items, where = (value, f"{where}[]") if isinstance(value, list) else ([value], where)
    for item in items:
        for key, inner in item.items() if isinstance(item, dict) else ():
            if key not in known:
                yield f"{where}.{key}", inner
            elif (nested := known[key]) is not None:
                yield from _strays(inner, nested, f"{where}.{key}")
