"""`Body`: the fields of a request that are not knobs, read with strict types."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar, overload

from trimtab.errors import bad_field

T = TypeVar("T")
_WORDS = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


class Body:
    """Remembers which fields were `taken`, so that the dialect reads all the rest and nothing goes unnoticed."""

    def __init__(self, fields: Mapping[str, Any], where: str = "") -> None:
        self.fields, self._where = fields, where
        self.taken: set[str] = set()

    def raw(self, name: str) -> Any:
        self.taken.add(name)
        return self.fields.get(name)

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

    def inner(self, name: str) -> Body:
        return Body(self.take(name, dict, {}), f"{self._where}{name}.")
