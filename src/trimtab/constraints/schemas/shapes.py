"""What can be told of a value from its schemas at a glance, which is enough to see that most unions are disjoint."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

from trimtab.constraints.schemas.reading import Document, Node, Schema

# JSON Schema's "number" is an integer or a fraction, so that no two kinds overlap.
KINDS = frozenset(("null", "boolean", "integer", "fraction", "string", "array", "object"))
_KIND_OF = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
UNWRITTEN = object()  # Stands for the value of a key that has only just closed.
_DEEPEST = 4  # Levels of unions and properties that are looked into.
_MOST_CONJUNCTS = 64


def kinds_named(types: Iterable[str]) -> frozenset[str]:
    return frozenset(kind for name in types for kind in (("integer", "fraction") if name == "number" else (name,)))


def kind_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "fraction"
    return _KIND_OF[type(value)]


def identity(value: Any) -> Hashable:
    """Equal for the values that JSON Schema takes for equal: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((name, identity(each)) for name, each in value.items())
    if isinstance(value, list):
        return "array", *map(identity, value)
    return isinstance(value, bool), value


class Shape:
    """Bounds on the values that satisfy all of some schemas. It may allow more than they do, and never less."""

    def __init__(self, document: Document, schemas: Iterable[Schema], depth: int = 0) -> None:
        document.check_time()
        self._document = document
        self._depth = depth
        self._properties: dict[str, Shape] = {}
        self.kinds = KINDS
        self.values: dict[Hashable, Any] | None = None  # All of them by their identity, if the schemas list them.
        self.conjuncts: list[Node] = []
        unread = list(schemas)
        while unread and len(self.conjuncts) < _MOST_CONJUNCTS:
            schema = unread.pop()
            if schema is False:
                self.kinds = frozenset()
            elif isinstance(schema, Node):
                self._meet(schema)
                unread += document.conjuncts(schema)

    def _meet(self, node: Node) -> None:
        self.conjuncts.append(node)
        if "type" in node:
            self.kinds &= kinds_named(node["type"])
        if "enum" in node:
            values = {identity(value): value for value in node["enum"]}
            self.values = {key: value for key, value in values.items() if self.values is None or key in self.values}
            self.kinds &= set(map(kind_of, self.values.values()))
        for keyword in ("anyOf", "oneOf"):
            if keyword in node and self._depth < _DEEPEST and len(node[keyword]) <= _DEEPEST:
                branches = [Shape(self._document, [branch], self._depth + 1) for branch in node[keyword]]
                self.kinds &= {kind for branch in branches for kind in branch.kinds}

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for node in self.conjuncts for name in node.get("required", ()))

    @cached_property
    def listed(self) -> dict[str, None]:
        return dict.fromkeys(name for node in self.conjuncts for name in node.get("properties", ()))

    def of_property(self, name: str) -> Shape:
        if name not in self._properties:
            schemas = []
            for node in self.conjuncts:
                if name in node.get("properties", ()):
                    schemas.append(node["properties"][name])
                elif "patternProperties" not in node:
                    schemas.append(node.get("additionalProperties", True))
            self._properties[name] = Shape(self._document, schemas, self._depth + 1)
        return self._properties[name]

    def excludes(self, other: Shape) -> bool:
        """Whether it is certain that no value has both shapes."""
        self._document.check_time()
        shared = self.kinds & other.kinds
        if not shared:
            return True
        if self.values is not None and other.values is not None:
            return self.values.keys().isdisjoint(other.values)
        return shared == {"object"} and self.telling_key(other, self.required | other.required) is not None

    def telling_key(self, other: Shape, names: Iterable[str]) -> str | None:
        """One of these keys that, if an object has it, rules out one shape or the other."""
        if self._depth >= _DEEPEST:
            return None
        return next((name for name in names if self.of_property(name).excludes(other.of_property(name))), None)


def schema_of_item(node: Node, index: int) -> Schema:
    first: list[Schema] = node.get("prefixItems", [])
    return first[index] if index < len(first) else node.get("items", True)


def schemas_of_property(document: Document, node: Node, name: str) -> list[Schema]:
    by_pattern = node.get("patternProperties", {})
    schemas = [schema for source, schema in by_pattern.items() if document.pattern(source).matches(name)]
    if name in node.get("properties", ()):
        schemas.append(node["properties"][name])
    return schemas or [node.get("additionalProperties", True)]
