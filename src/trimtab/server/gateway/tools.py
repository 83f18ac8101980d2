"""A required tool call as a JSON schema, for an upstream that cannot force a call by itself."""

from __future__ import annotations

from typing import Any

from trimtab.text.formats.parameters import rerooted
from trimtab.text.tools import Toolset, arguments_schema


def call_schema(toolset: Toolset) -> dict[str, Any]:
    """One call in the plain form, since a schema is the one constraint that every upstream takes."""
    calls = []
    definitions = {}
    for index, (name, function) in enumerate(toolset.functions.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = rerooted(arguments_schema(name, function), place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}
