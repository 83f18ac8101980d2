"""Which schemas OpenAI takes as strict ones, and tools in the form that it takes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.schemas import ANNOTATIONS, FORMATS, STRUCTURE, has_type, hosted_parameters, subschemas
from trimtab.knobs.frozen import thaw

_KEYWORDS = {
    *ANNOTATIONS,
    *STRUCTURE,
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems"),
    *("multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
}


def is_strict(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "object" and "anyOf" not in schema and all(map(_is_taken, subschemas(thaw(schema))))


def _is_taken(schema: Json) -> bool:
    if "$ref" in schema:
        return len(schema) == 1
    if not _KEYWORDS.issuperset(schema) or schema.get("format", FORMATS[0]) not in FORMATS:
        return False
    if has_type(schema, "object"):
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        requires_all = (
            isinstance(properties, dict) and isinstance(required, list) and {*map(str, required)} == {*properties}
        )
        return requires_all and schema.get("additionalProperties") is False
    if has_type(schema, "array"):
        return isinstance(schema.get("items"), dict)
    return "type" in schema or "anyOf" in schema


def hosted_tool(tool: Mapping[str, Any]) -> Json:
    function = tool["function"]
    written = {key: function[key] for key in ("name", "description") if key in function}
    if examples := function.get("examples"):
        listed = f"Examples of its arguments: {json.dumps(examples, ensure_ascii=False)}"
        written["description"] = f"{written.get('description', '')}\n{listed}".strip()
    if function.get("parameters"):
        written["parameters"] = hosted_parameters(function)
    if function.get("strict") and is_strict(written.get("parameters", {})):
        written["strict"] = True
    return {"type": "function", "function": written}
