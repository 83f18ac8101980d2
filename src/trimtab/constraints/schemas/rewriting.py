"""From a schema to one that llguidance compiles.

Each keyword is passed on, or is replaced by some that allow the same values or fewer, or is noted in `unenforced`, to
be checked as the value closes. The order of what is written gives that of an object's keys, and so a seed's text.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from trimtab.constraints.schemas import keywords, unions
from trimtab.constraints.schemas.keywords import Concession, Rewrite, Rewritten
from trimtab.constraints.schemas.negation import LARGEST_EXACT
from trimtab.constraints.schemas.reading import COMBINERS, REFERENCE_PREFIX, Document, Node, Schema, SchemaError

_AS_THEY_ARE = {"$ref", "type", "required", "minLength", "maxLength", "minItems", "maxItems", "multipleOf"}
_OUTWARD = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_REWRITES: dict[str, Callable[[Rewriter, Node], Rewrite]] = {
    "patternProperties": keywords.pattern_properties,
    "minProperties": keywords.min_properties,
    "maxProperties": keywords.max_properties,
    "allOf": unions.switch,
    "if": unions.if_,
    "dependentRequired": partial(unions.dependent, "dependentRequired"),
    "dependentSchemas": partial(unions.dependent, "dependentSchemas"),
    "pattern": keywords.pattern,
    "format": keywords.format_,
    "oneOf": unions.one_of,
    "not": unions.not_,
    "uniqueItems": keywords.unique_items,
    "contains": keywords.contains,
    "propertyNames": keywords.property_names,
    "unevaluatedItems": keywords.unevaluated_items,
    "unevaluatedProperties": keywords.unevaluated_properties,
}
_LEADING = {"pattern", "format", "oneOf", "not"}  # Their further schemas come before those of the others.


class Rewriter:
    """Rewrites a document as it is made, and keeps what each `Rewrite` has to tell. Raises SchemaError."""

    def __init__(self, document: Document, concessions: Collection[Concession]) -> None:
        self.document = document
        self._concessions = concessions
        self.conditions = unions.Conditions(document, conceded=self.concedes(Concession.REWRITES))
        self.unenforced: dict[Node, str] = {}  # The first such keyword of each.
        self.warnings: list[str] = []
        self.narrowed = False
        self._done: dict[Node, dict[str, Any]] = {}
        table = {name.removeprefix(REFERENCE_PREFIX): self.schema(each) for name, each in document.definitions.items()}
        self.rewritten = {**self._node(document.root), "$defs": table}

    def concedes(self, concession: Concession) -> bool:
        return concession in self._concessions

    def schema(self, schema: Schema) -> Rewritten:
        if isinstance(schema, bool):
            return schema
        if schema not in self._done:
            self._done[schema] = self._node(schema)
        return self._done[schema]

    def leave_combinations(self) -> None:
        """For a grammar that knows little but each argument's own keywords: leave all else to the checks."""
        root = self.document.root
        for node in self.document.applied_in_place(root):
            for keyword in node.keys() - {"type", "properties", "required", "additionalProperties", *COMBINERS}:
                self.unenforced.setdefault(root, keyword)
        for node in self.document.nodes:
            combiners = [keyword for keyword in COMBINERS if keyword in node]
            if "oneOf" in node or (combiners and len(node.keys() - {"type"}) > 1):
                self.unenforced.setdefault(node, combiners[0])

    def _node(self, node: Node) -> dict[str, Any]:
        self.document.check_time()
        passed_on = self._passed_on(node)
        if "$ref" in node and self.document.definitions[node["$ref"]] is False:
            return {"enum": []}  # llguidance refuses a reference to nothing, even where it is optional.
        if self._is_too_hard_to_intersect(node):
            return self._one_part(node, _joined(passed_on, self._rewrites(node, ["patternProperties"])))
        return _joined(passed_on, self._rewrites(node, _REWRITES))

    def _passed_on(self, node: Node) -> dict[str, Any]:
        schema: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword in _AS_THEY_ARE:
                schema[keyword] = value
            elif keyword in ("items", "additionalProperties"):
                schema[keyword] = self.schema(value)
            elif keyword in ("prefixItems", "allOf", "anyOf", "oneOf"):
                schema[keyword] = list(map(self.schema, value))
            elif keyword == "properties":
                schema[keyword] = {name: self.schema(each) for name, each in value.items()}
            elif keyword in _OUTWARD:
                schema[keyword] = _exact_bound(node, keyword)
            elif keyword == "enum":
                schema[keyword] = _exact_values(node)
        return schema

    def _rewrites(self, node: Node, wanted: Iterable[str]) -> dict[str, Rewrite]:
        rewrites = {}
        for keyword in filter(node.__contains__, wanted):
            rewrite = rewrites[keyword] = _REWRITES[keyword](self, node)
            if rewrite.checked:
                self.unenforced.setdefault(node, keyword)
            if rewrite.warning:
                self.warnings.append(f"{node.place_of(keyword)} {rewrite.warning}")
            self.narrowed |= rewrite.narrowed
        return rewrites

    def _is_too_hard_to_intersect(self, node: Node) -> bool:
        """llguidance cannot intersect a definition with anything while inside it, nor patterns that overlap."""
        if node.keys().isdisjoint(COMBINERS) or (len(node) == 1 and len(node.get("allOf", ())) <= 1):
            return False
        if self.concedes(Concession.INTERSECTIONS):
            return True
        is_conceded = self.concedes(Concession.RECURSIVE_INTERSECTIONS)
        return is_conceded and any("$ref" in each for each in self.document.applied_in_place(node))

    def _one_part(self, node: Node, schema: dict[str, Any]) -> dict[str, Any]:
        """One of the schemas that were to be intersected. The others are left to the checks."""
        keyword = next(keyword for keyword in COMBINERS if keyword in node)
        self.unenforced.setdefault(node, keyword)
        if "properties" in node:
            return {name: value for name, value in schema.items() if name not in COMBINERS}
        if keyword == "allOf":
            return {"allOf": schema["allOf"][:1]}
        return {"anyOf" if keyword == "oneOf" else keyword: schema[keyword]}


def _joined(passed_on: dict[str, Any], rewrites: dict[str, Rewrite]) -> dict[str, Any]:
    if not rewrites:
        return passed_on
    schema: dict[str, Any] = {}
    for keyword, value in passed_on.items():
        instead = rewrites[keyword].instead if keyword in rewrites else None
        schema |= {keyword: value} if instead is None else instead
    for rewrite in rewrites.values():
        schema |= rewrite.keywords
    in_order = sorted(rewrites, key=lambda keyword: keyword not in _LEADING)
    if further := [each for keyword in in_order for each in rewrites[keyword].further]:
        schema["allOf"] = [*schema.pop("allOf", []), *further]
    return schema


def _exact_bound(node: Node, keyword: str) -> float:
    bound: float = node[keyword]
    if abs(bound) <= LARGEST_EXACT:
        return bound
    if bound * _OUTWARD[keyword] < 0:
        raise SchemaError(node.place_of(keyword), "allows only numbers past 2^53")
    return _OUTWARD[keyword] * LARGEST_EXACT


def _exact_values(node: Node) -> list[Any]:
    values = [value for value in node["enum"] if not _holds_inexact_integer(value)]
    if node["enum"] and not values:
        raise SchemaError(node.path, "has a const or enum that holds only integers past 2^53")
    return values


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > LARGEST_EXACT
