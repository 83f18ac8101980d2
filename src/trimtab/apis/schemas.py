"""The part of JSON Schema that hosted APIs take. They refuse a schema with more, where other servers pass over it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trimtab.apis.body import Json
from trimtab.knobs.frozen import thaw

ANNOTATIONS = {"$schema", "title", "description", "default", "examples"}
STRUCTURE = {
    *("type", "enum", "const", "anyOf", "$ref", "$defs", "definitions"),
    *("properties", "required", "additionalProperties", "items"),
}
FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
_BY_NAME = ("properties", "$defs", "definitions")
_LISTED = ("anyOf", "allOf", "oneOf")
_NOT_AT_A_TOOLS_ROOT = (*_LISTED, "enum", "not")


def subschemas(schema: Json) -> Iterator[Json]:
    """The schema and those in it. The caller may change each before its own are looked for."""
    yield schema
    inner = [schema.get("items")]
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            inner += value.values()
        elif keyword in _LISTED and isinstance(value, list):
            inner += value
    for each in inner:
        if isinstance(each, dict):
            yield from subschemas(each)


def has_type(schema: Json, name: str) -> bool:
    kind = schema.get("type")
    return kind == name or (isinstance(kind, list) and name in kind)


def describe_instead(schema: Json, is_refused: Callable[[str, Any], bool]) -> None:
    """Move keywords into the description, where the model still reads them."""
    moved = {keyword: schema.pop(keyword) for keyword, value in list(schema.items()) if is_refused(keyword, value)}
    if moved:
        rule = f"It must also satisfy {json.dumps(moved, ensure_ascii=False)}"
        schema["description"] = f"{schema.get('description', '')}\n{rule}".strip()


def hosted_parameters(function: Mapping[str, Any]) -> Json:
    """A tool's schema: a plain object at its root, and with items for every array."""
    parameters: Json = {**thaw(function.get("parameters", {})), "type": "object"}
    describe_instead(parameters, lambda keyword, _: keyword in _NOT_AT_A_TOOLS_ROOT)
    parameters["properties"] = parameters.get("properties") or {}
    for schema in subschemas(parameters):
        if has_type(schema, "array"):
            schema.setdefault("items", {})
    return parameters
