"""Fitting tools to a template. Many rewrite a schema in a notation of their own, which has no place for all of it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from trimtab.text import probes
from trimtab.text.skeleton import Skeleton

Tool: TypeAlias = Mapping[str, Any]
# Their values are a schema's grammar. All others are its author's words and figures.
_STRUCTURE = ("type", "required", "$ref", "$schema", "$id")


class ToolFitter:
    """`offer` gives the text of a short chat that offers some tools, or nothing if the template fails."""

    def __init__(self, source: str, offer: Callable[[Sequence[Tool]], str]) -> None:
        self._source = source
        self._offer = offer
        self._fit_json = lru_cache(maxsize=8)(self._fit)  # Every turn of a chat brings the same tools again.

    def fit(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """A tool whose parameters the template does not show in full has them in its description too."""
        return self._fit_json(json.dumps(tools))

    def _fit(self, text: str) -> Sequence[Tool]:
        tools: list[Tool] = json.loads(text)
        if not self._offer(probes.TOOLS):
            return tools  # It fails for another reason, such as a variable that only a request brings.
        if not self._offer(tools):
            tools = list(map(completed_tool, tools))
        return list(map(self._fit_one, tools))

    def _fit_one(self, tool: Tool) -> Tool:
        function = tool["function"]
        if "parameters" not in function:
            return tool
        skeleton = Skeleton(self._source)
        bare = {**function, "parameters": self._of_schema(function["parameters"], function["name"], skeleton)}
        prompt = self._offer([tool])
        if prompt and not (skeleton.damaged(prompt) or skeleton.fault(self._offer([{**tool, "function": bare}]))):
            return tool
        schema = f"The JSON Schema of its parameters: {json.dumps(function['parameters'], ensure_ascii=False)}"
        described = {**function, "description": f"{function.get('description', '')} {schema}".lstrip()}
        if prompt:
            return {**tool, "function": described}
        return completed_tool({**tool, "function": {**described, "parameters": {}}})

    def _of_schema(self, schema: Any, name: str, skeleton: Skeleton) -> Any:
        if isinstance(schema, list):
            return [self._of_schema(each, name, skeleton) for each in schema]
        if not isinstance(schema, dict):
            return skeleton.of_value(schema)
        bare = dict(schema)
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                keys = {key: self._of_key(key, skeleton) for key in value}
                bare[keyword] = {keys[key]: self._of_schema(each, key, skeleton) for key, each in value.items()}
                if isinstance(schema.get("required"), list):
                    bare["required"] = [keys.get(str(key), key) for key in schema["required"]]
            elif keyword not in _STRUCTURE and not (keyword == "title" and _letters(value) == _letters(name)):
                bare[keyword] = self._of_schema(value, keyword, skeleton)
        return bare

    def _of_key(self, key: str, skeleton: Skeleton) -> str:
        """One that the template names stays, since it may take a property called "type" for the keyword."""
        return key if f"'{key}'" in self._source or f'"{key}"' in self._source else skeleton.of_text(key)


def _letters(name: object) -> str:
    """pydantic gives the key max_days the title "Max Days", which says nothing more."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def skeleton_of_tool(tool: Tool, skeleton: Skeleton) -> Tool:
    """Enough to see whether a chat shows it. Its parameters were seen to when it was fitted."""
    function = tool["function"]
    texts = {key: skeleton.of_value(function[key]) for key in ("name", "description") if key in function}
    return completed_tool({"type": "function", "function": texts})


def completed_tool(tool: Tool) -> Tool:
    """With the optional fields that some templates take for granted."""
    function = {"description": "", **tool["function"]}
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    if isinstance(parameters["properties"], Mapping):
        parameters["properties"] = {
            key: {"description": "", **(schema if isinstance(schema, Mapping) else {})}
            for key, schema in parameters["properties"].items()
        }
    return {**tool, "function": {**function, "parameters": parameters}}
