"""What a tool's schema says of one argument, for formats in which only the schema can tell "1" from 1."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Schema: TypeAlias = Mapping[str, Any]
# Those that limit a value. Any other key, such as a title or a vendor's own, is an annotation.
_KEYWORDS = frozenset(
    (
        *("type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
        *("minLength", "maxLength", "pattern", "format"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
        *("properties", "required", "additionalProperties", "patternProperties", "unevaluatedProperties"),
        *("propertyNames", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    )
)
JSON_TYPES: dict[type, str] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_ALTERNATIVES_VISITED = 200  # References may form a loop.


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Schemas of one `type` each, or of none, that between them accept what this one does."""
    found: list[Schema] = []
    waiting = [schema]
    for _ in range(_MOST_ALTERNATIVES_VISITED):
        if not waiting:
            break
        option = waiting.pop(0)
        if not isinstance(option, Mapping):
            found += [] if option is False else [{}]
        elif (narrower := _split(option, root)) is None:
            found.append(option)
        else:
            waiting[:0] = narrower
    return found


def keywords_of(schema: Schema) -> frozenset[str]:
    return _KEYWORDS.intersection(schema)


def is_bare_string(schema: Schema) -> bool:
    """Whether a grammar can write it without quotes. A string with a pattern or a format is written as JSON."""
    lengths = [schema.get(key, 0) for key in ("minLength", "maxLength")]
    return (
        schema.get("type") == "string"
        and keywords_of(schema) <= {"type", "enum", "minLength", "maxLength"}
        and isinstance(schema.get("enum", []), list)
        and all(type(length) is int and length >= 0 for length in lengths)
    )


def json_openings(options: Sequence[Schema]) -> str:
    """The characters that no bare string may begin with, since the schema also has a list or an object here."""
    return "[{" if any(option.get("type") in ("array", "object") for option in options) else ""


def _split(schema: Schema, root: Schema) -> list[object] | None:
    """One step of `alternatives`, or None if there is no more to do."""

    def merged(keyword: str, part: object) -> object:
        rest = {key: value for key, value in schema.items() if key != keyword}
        if not isinstance(part, Mapping):
            return rest if part else False
        return {**rest, **part}

    if isinstance(reference := schema.get("$ref"), str) and (target := _resolve(reference, root)) is not None:
        return [merged("$ref", target)]
    for keyword in ("anyOf", "oneOf"):
        if isinstance(schema.get(keyword), list):
            return [merged(keyword, part) for part in schema[keyword]]
    if isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
        return [merged("allOf", schema["allOf"][0])]
    if "const" in schema:
        return [merged("const", {"enum": [schema["const"]]})]
    kind = schema.get("type")
    if isinstance(kind, list):
        return [{**schema, "type": each} for each in kind]
    if kind is None and isinstance(schema.get("enum"), list):
        return [{**schema, "type": list(dict.fromkeys(JSON_TYPES.get(type(value), "") for value in schema["enum"]))}]
    return None


def _resolve(reference: str, root: Schema) -> object:
    if not reference.startswith("#"):
        return None
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def rerooted(schema: Any, root: str) -> Any:
    """For a schema that moves into another: with its references to itself pointing at its new place."""
    if isinstance(schema, list | tuple):
        return [rerooted(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: rerooted(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        moved["$ref"] = root + reference[1:]
    return moved
