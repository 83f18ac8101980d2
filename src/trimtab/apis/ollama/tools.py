"""Tools as Ollama takes them. It reads a few keywords of a parameter, and drops the rest without a word."""

from __future__ import annotations

from trimtab.apis.body import Json
from trimtab.apis.schemas import describe_instead, hosted_parameters

_READ = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_NOT_MISSED = ("title", "additionalProperties")


def taken_tool(tool: Json) -> Json:
    function = tool["function"]
    if "parameters" not in function:
        return tool
    parameters = hosted_parameters(function)
    description = f"{function.get('description', '')}\n{parameters.pop('description', '')}".strip()
    parameters["properties"] = _taken_properties(parameters["properties"])
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _taken_properties(properties: object) -> Json:
    return {name: _taken(schema) for name, schema in properties.items()} if isinstance(properties, dict) else {}


def _taken(schema: object) -> Json:
    if not isinstance(schema, dict):  # It refuses `true` and `false`.
        return {}
    describe_instead(schema, lambda keyword, _: keyword not in (*_READ, *_NOT_MISSED))
    if "properties" in schema:
        schema["properties"] = _taken_properties(schema["properties"])
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = list(map(_taken, schema["anyOf"]))
    return schema
