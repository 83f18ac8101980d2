"""A required tool call as a JSON schema, for an upstream that cannot force a call by itself."""

from __future__ import annotations

from typing import Any

from trimtab.apis.body import Json
from trimtab.text.tools import Toolset, arguments_schema


def call_schema(toolset: Toolset) -> Json:
    """One call, in the form that `as_plain_text` asks for."""
    calls, definitions = [], {}
    for index, (name, function) in enumerate(toolset.functions.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _moved(arguments_schema(name, function.get("parameters", {})), place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """With its references to itself pointing at its new place."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    reference = schema.get("$ref")
    return moved | {"$ref": root + reference[1:]} if isinstance(reference, str) and reference[:1] == "#" else moved
