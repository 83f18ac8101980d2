"""The opposite of a simple schema, written without `not`. It turns conditions and exclusions into plain unions."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from trimtab.constraints.schemas.patterns import other_than
from trimtab.constraints.schemas.reading import Document, Schema
from trimtab.constraints.schemas.shapes import Shape, identity, kind_of, kinds_named

Options = list[dict[str, Any]]  # Schemas for llguidance, of which one must hold.

# A bound, with the type that it is for, the opposite bound, and how far that lies from it.
_OPPOSITE_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}
MOST_OPTIONS = 16
_MOST_STEPS = 200
_LONGEST_TEXTS = 200  # Characters in all the strings to avoid. Their pattern grows with the square of this.
LARGEST_EXACT = 2**53  # llguidance holds every number as a float64.


class _TooHardError(Exception):
    pass


def negated(document: Document, schema: Schema, context: Shape) -> Options | None:
    """The values of the shape `context` that fail `schema`, exactly. None if that cannot be said briefly."""
    try:
        return _Negation(document).of(schema, context)
    except _TooHardError:
        return None


class _Negation:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._steps = 0

    def of(self, schema: Schema, context: Shape) -> Options:
        """A value fails a schema if it fails any one keyword."""
        if isinstance(schema, bool):
            return [] if schema else [{}]
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooHardError
        options = [option for keyword, value in schema.items() for option in self._failing(keyword, value, context)]
        if len(options) > MOST_OPTIONS:
            raise _TooHardError
        return options

    def _failing(self, keyword: str, value: Any, context: Shape) -> Options:
        if keyword in _OPPOSITE_BOUNDS:
            return _beyond(keyword, value)
        match keyword:
            case "type":
                return _of_kinds(context.kinds - kinds_named(value))
            case "enum":
                return _unlisted(value, context)
            case "required":
                return [without_key(name) for name in value if name not in context.required]
            case "properties":
                return [
                    {"type": "object", "required": [name], "properties": {name: {"anyOf": options}}}
                    for name, schema in value.items()
                    if (options := self.of(schema, context.of_property(name)))
                ]
            case "$ref":
                return self.of(self._document.definitions[value], context)
            case "allOf":
                return [option for schema in value for option in self.of(schema, context)]
            case "anyOf":
                return self._failing_all(value, context)
            case "items" | "additionalProperties" if value is True:
                return []
        raise _TooHardError

    def _failing_all(self, schemas: list[Schema], context: Shape) -> Options:
        combinations: Options = [{}]
        for schema in schemas:
            options = self.of(schema, context)
            combinations = [{"allOf": [earlier, option]} for earlier in combinations for option in options]
            if len(combinations) > MOST_OPTIONS:
                raise _TooHardError
        return combinations


def without_key(name: str) -> dict[str, Any]:
    return {"type": "object", "properties": {name: False}}


def _beyond(keyword: str, bound: float) -> Options:
    kind, opposite, step = _OPPOSITE_BOUNDS[keyword]
    if abs(bound) >= LARGEST_EXACT:
        raise _TooHardError
    if step < 0 and bound == 0:
        return []
    return [{"type": kind, opposite: bound + step}]


def _of_kinds(kinds: frozenset[str]) -> Options:
    if "fraction" in kinds:
        if "integer" not in kinds:
            raise _TooHardError
        kinds = kinds - {"fraction", "integer"} | {"number"}
    return [{"type": sorted(kinds)}] if kinds else []


def _unlisted(values: list[Any], context: Shape) -> Options:
    listed = set(map(identity, values))
    if context.values is not None:
        others = [value for key, value in context.values.items() if key not in listed]
        return [{"enum": others}] if others else []
    values = [value for value in values if kind_of(value) in context.kinds]
    texts = [value for value in values if isinstance(value, str)]
    numbers = sorted(value for value in values if type(value) in (int, float))
    touched = set(map(kind_of, values))
    if touched & {"array", "object"} or sum(map(len, texts)) > _LONGEST_TEXTS:
        raise _TooHardError
    options: Options = []
    if texts:
        options.append({"type": "string", "pattern": other_than(texts)})
    if "boolean" in touched:
        options += [{"enum": [value]} for value in (True, False) if identity(value) not in listed]
    if numbers:
        touched |= {"integer", "fraction"}
        options += _between(numbers, whole="fraction" not in context.kinds)
    return options + _of_kinds(context.kinds - touched)


def _between(numbers: list[float], *, whole: bool) -> Options:
    """The gaps before, between and after some sorted numbers."""
    options = _beyond("minimum", numbers[0]) + _beyond("maximum", numbers[-1])
    for low, high in pairwise(numbers):
        if high - low > (1 if whole else 0):
            options.append({"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high})
    return options
