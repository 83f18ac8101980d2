"""Whether a value satisfies a schema, by the `jsonschema` package; and whether an unfinished one still can."""

from __future__ import annotations

import ipaddress
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from trimtab.constraints.schemas.formats import FORMATS
from trimtab.constraints.schemas.patterns import Pattern
from trimtab.constraints.schemas.reading import REFERENCE_PREFIX, Document, Node, Schema
from trimtab.constraints.schemas.shapes import UNWRITTEN, Shape, identity, schema_of_item, schemas_of_property

_MOST_STEPS = 200_000  # For one check, which runs on the engine's thread.

# Each raises ValueError for a text of another format.
_PARSERS: dict[str, Callable[[str], object]] = {
    "regex": lambda text: Pattern(text).compiled,
    "json-string": json.loads,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipvanynetwork": ipaddress.ip_network,
}
# The grammar enforces these formats. Here it is enough to tell them apart, as the branches of a oneOf.
_OUTLINES = {
    "date": r"^\d{4}-\d\d-\d\d$",
    "date-time": r"^\d{4}-\d\d-\d\d[Tt]\d\d:",
    "time": r"^\d\d:\d\d:\d\d",
    "duration": r"^P[\dT]",
    "email": "@",
    "hostname": r"^[A-Za-z0-9.-]+$",
    "uri": r"^[A-Za-z][A-Za-z0-9+.-]*:",
    "uuid": r"^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}


class Validator:
    """One output's checks against one document. A fault is the keyword that fails, or None."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._pattern = document.pattern
        # By schema and by the value's identity. It holds the value too, so that no other can take that identity.
        self._errors: dict[tuple[Node, int], tuple[ValidationError | None, Any]] = {}
        self._faults_in_unfinished: dict[tuple[Node, int], str | None] = {}  # By schema and depth, for one check.
        self._steps = 0
        self._repair: tuple[Any, Callable[[], str | None]] | None = None  # The last value to fail that may have one.
        self._identities: dict[int, tuple[Any, Any]] = {}
        table = {name.removeprefix(REFERENCE_PREFIX): schema for name, schema in document.definitions.items()}
        self._validator = self._validator_class()({"$defs": table})

    def first_fault(self, nodes: list[Node], value: Any, unfinished: list[Any]) -> str | None:
        """Of a value that has closed; or one that nothing can mend, if there are `unfinished` arrays and objects.

        The first of those is the value, and each is the last item of the one before. Raises TimeoutError.
        """
        self._steps = 0
        self._faults_in_unfinished.clear()
        faults = (self._fault_so_far(node, unfinished) if unfinished else self._fault(node, value) for node in nodes)
        return next(filter(None, faults), None)

    def first_error(self, schema: Schema, value: Any) -> ValidationError | None:
        """Its `validator` is the keyword that fails, and its `path` leads to the place. Raises TimeoutError."""
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TimeoutError("it takes too long")
        if isinstance(schema, bool):
            return None if schema else ValidationError("", validator="false")
        key = (schema, id(value))
        if key not in self._errors:
            error = next(self._validator.descend(value, schema), None)
            if error and not error.validator:
                error.validator = "false"
            self._errors[key] = (error, value)
        return self._errors[key][0]

    def repair(self, value: Any) -> str | None:
        """For a value that has just failed: the JSON of a better one, or its start, where chance would seldom do."""
        return self._repair[1]() if self._repair and self._repair[0] is value else None

    def _matches(self, source: str, text: str) -> bool:
        matches = self._pattern(source).matches(text)
        if not matches:
            self._repair = text, partial(_repaired_string, self._pattern(source), text)
        return matches

    def _fault(self, schema: Schema, value: Any) -> str | None:
        error = self.first_error(schema, value)
        return None if error is None else str(error.validator)

    def _fault_so_far(self, schema: Schema, unfinished: list[Any]) -> str | None:
        if isinstance(schema, bool):
            return None if schema else "false"
        key = (schema, len(unfinished))
        if key not in self._faults_in_unfinished:
            self._faults_in_unfinished[key] = next(filter(None, self._each_fault_so_far(schema, unfinished)), None)
        return self._faults_in_unfinished[key]

    def _each_fault_so_far(self, node: Node, unfinished: list[Any]) -> Iterator[str | None]:
        value = unfinished[0]
        kind = "array" if isinstance(value, list) else "object"
        if kind not in node.get("type", [kind]):
            yield "type"
        others = self._document.conjuncts(node)
        if kind == "object":
            others += [schema for name, schema in node.get("dependentSchemas", {}).items() if name in value]
        for schema in others:
            yield self._fault_so_far(schema, unfinished)
        for keyword in ("anyOf", "oneOf"):
            if keyword in node and all(self._fault_so_far(schema, unfinished) for schema in node[keyword]):
                yield keyword
        if kind == "object" and sum(_is_met_for_good(schema, value) for schema in node.get("oneOf", ())) > 1:
            yield "oneOf"
        if kind == "object" and _is_met_for_good(node.get("not", False), value):
            yield "not"
        if value:
            yield from (self._item_faults if kind == "array" else self._property_faults)(node, unfinished)

    def _item_faults(self, node: Node, unfinished: list[Any]) -> Iterator[str | None]:
        """Of the last item only, since the others were looked at in their turn."""
        items, *inner = unfinished
        schema = schema_of_item(node, len(items) - 1)
        yield self._fault_so_far(schema, inner) if inner else self._fault(schema, items[-1])
        if node.get("uniqueItems") is True and not inner and self._has_repeats(items):
            self._repair = items[-1], partial(self._unused_item, schema, items)
            yield "uniqueItems"
        if "contains" in node and not inner:
            found = sum(not self._fault(node["contains"], item) for item in items)
            if found > node.get("maxContains", found):
                yield "maxContains"
            if found + node.get("maxItems", math.inf) - len(items) < node.get("minContains", 1):
                yield "minContains"

    def _property_faults(self, node: Node, unfinished: list[Any]) -> Iterator[str | None]:
        members, *inner = unfinished
        if len(members) > node.get("maxProperties", len(members)):
            yield "maxProperties"
        for name, value in members.items():
            if self._fault(node.get("propertyNames", True), name):
                yield "propertyNames"
            for schema in schemas_of_property(self._document, node, name):
                if value is UNWRITTEN:
                    yield "additionalProperties" if schema is False else None
                elif inner and value is inner[0]:
                    yield self._fault_so_far(schema, inner)
                else:
                    yield self._fault(schema, value)

    def _has_repeats(self, items: list[Any]) -> bool:
        for item in items:
            if id(item) not in self._identities:
                self._identities[id(item)] = (identity(item), item)
        return len({self._identities[id(item)][0] for item in items}) < len(items)

    def _unused_item(self, schema: Schema, items: list[Any]) -> str | None:
        """The JSON of a value that is not among the `items`: one that the schema lists, or one near its least."""
        shape = Shape(replace(self._document, deadline=math.inf), [schema])
        if shape.values is not None:
            values = list(shape.values.values())
        else:
            least = max((node.get("minimum", node.get("exclusiveMinimum", 0)) for node in shape.conjuncts), default=0)
            values = [math.floor(least) + step for step in range(len(items) + 1)]
        used = set(map(identity, items))
        unused = (value for value in values if identity(value) not in used and not self._fault(schema, value))
        return next((json.dumps(value, ensure_ascii=False) for value in unused), None)

    def _has_format(self, name: str, text: str) -> bool:
        if name in _PARSERS:
            try:
                _PARSERS[name](text)
            except ValueError:
                return False
            return True
        rules = FORMATS.get(name, {})
        source = _OUTLINES.get(rules.get("format", "")) or rules.get("pattern")
        return source is None or self._pattern(source).matches(text)

    def _evaluates(self, node: Node, value: dict[str, Any], name: str) -> bool:
        """Whether `node`, or a schema that it applies to the same value and that holds, speaks of this key."""
        if "additionalProperties" in node or name in node.get("properties", ()):
            return True
        if any(self._pattern(source).matches(name) for source in node.get("patternProperties", ())):
            return True
        others = [*self._document.conjuncts(node), *node.get("anyOf", ()), *node.get("oneOf", ())]
        others += [schema for key, schema in node.get("dependentSchemas", {}).items() if key in value]
        if "if" in node:
            others += [node["if"], node.get("else" if self._fault(node["if"], value) else "then", True)]
        holding = (other for other in others if isinstance(other, Node) and not self._fault(other, value))
        return any("unevaluatedProperties" in other or self._evaluates(other, value, name) for other in holding)

    def _validator_class(self) -> Any:
        """The package's, but for keywords on which it can take unbounded time, or is not exact."""

        def reference(_: Any, uri: str, value: Any, node: Node) -> Iterator[ValidationError]:
            if error := self.first_error(self._document.definitions[uri], value):
                yield ValidationError("", validator=str(error.validator), path=error.path)

        def members(_: Any, __: Any, value: Any, node: Node) -> Iterator[ValidationError]:
            for name, member in value.items() if isinstance(value, dict) else ():
                for schema in schemas_of_property(self._document, node, name):
                    if error := self.first_error(schema, member):
                        keyword = "additionalProperties" if schema is False else str(error.validator)
                        yield ValidationError("", validator=keyword, path=[name, *error.path])

        def unevaluated(_: Any, schema: Schema, value: Any, node: Node) -> Iterator[ValidationError]:
            for name, member in value.items() if isinstance(value, dict) else ():
                if not self._evaluates(node, value, name) and self._fault(schema, member):
                    yield ValidationError("")

        keywords = {
            "unevaluatedProperties": unevaluated,
            "$ref": reference,
            "properties": members,
            "patternProperties": members,
            "additionalProperties": members,
            "pattern": _keyword((str,), self._matches),
            "format": _keyword((str,), self._has_format),
            "uniqueItems": _keyword((list,), lambda unique, items: not (unique is True and self._has_repeats(items))),
            # As the decimals that were written: in floats, 0.07 is no multiple of 0.01.
            "multipleOf": _keyword((int, float), lambda step, number: _decimal(number) % _decimal(step) == 0),
        }
        return validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]


def _repaired_string(pattern: Pattern, text: str) -> str | None:
    """The JSON of a string that satisfies the pattern's back-references, or of the start of one."""
    repaired = pattern.repaired(text)
    if repaired is None:
        return None
    spelt = json.dumps(repaired, ensure_ascii=False)
    return spelt if pattern.matches(repaired) else spelt.removesuffix('"')


def _is_met_for_good(schema: Schema, members: dict[str, Any]) -> bool:
    """Whether all that a schema asks for is some keys, and they have been written."""
    return isinstance(schema, Node) and schema.keys() == {"required"} and members.keys() >= set(schema["required"])


def _keyword(types: tuple[type, ...], holds: Callable[[Any, Any], bool]) -> Callable[..., Iterator[ValidationError]]:
    def errors(_: Any, argument: Any, value: Any, node: Node) -> Iterator[ValidationError]:
        if type(value) in types and not holds(argument, value):
            yield ValidationError("")

    return errors


def _decimal(number: float) -> Fraction:
    return Fraction(repr(number))
