"""Tools that a model may call, and a call as it streams."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trimtab.errors import RequestError, bad_field, brief

AUTO = "auto"
NONE = "none"
REQUIRED = "required"
NAME = r"[\w.:-]{1,128}"
TEXT_ARGUMENT = "input"  # The one parameter of a function that stands for a tool which takes free text.
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


@dataclass(frozen=True)
class Toolset:
    """`tools` are in OpenAI's chat form. A `required` call to one named tool has that name in `only`."""

    tools: tuple[dict[str, Any], ...]
    choice: str = AUTO
    only: str | None = None
    parallel: bool = True
    introduced: frozenset[str] = frozenset()  # The names of those whose definitions stand in a message.

    @classmethod
    def checked(cls, tools: object, choice: object = None, parallel: object = None) -> Toolset | None:
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`; None if no call can be made."""
        if not isinstance(tools, list | tuple | None):
            raise bad_field("tools", tools, "must be a list")
        if not isinstance(parallel, bool | None):
            raise bad_field("parallel_tool_calls", parallel, "must be true or false")
        checked = tuple(_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ()))
        names = [tool["function"]["name"] for tool in checked]
        if len(set(names)) < len(names):
            raise bad_field("tools", names, "two tools have the same name")
        only = None
        if isinstance(choice, Mapping):
            function = choice.get("function", choice)
            only = function.get("name") if isinstance(function, Mapping) else None
            if only not in names:
                raise bad_field("tool_choice", only, f"must name one of the tools, which are {brief(names)}")
            choice = REQUIRED
        if choice not in (None, AUTO, NONE, REQUIRED):
            raise bad_field("tool_choice", choice, 'must be "auto", "none", "required" or a named function')
        if choice == REQUIRED and not checked:
            raise bad_field("tool_choice", choice, "needs tools")
        if choice == NONE or not checked:
            return None
        return cls(checked, str(choice or AUTO), only, parallel is not False and only is None)

    @property
    def functions(self) -> dict[str, Mapping[str, Any]]:
        """The functions that may be called, by name."""
        return {tool["function"]["name"]: tool["function"] for tool in self.callable_tools}

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        return [tool for tool in self.tools if self.only in (None, tool["function"]["name"])]

    @property
    def listed(self) -> Toolset:
        """Those that a prompt lists, so that a tool which is found in mid-conversation leaves its start as it was.

        A template explains how to make a call only beside a list, so the list always has a tool that may be called.
        """
        tools = tuple(tool for tool in self.tools if tool["function"]["name"] not in self.introduced)
        others = replace(self, tools=tools)
        return others if others.callable_tools else self


@dataclass(frozen=True)
class CallDelta:
    """More of one call. The first piece has its id and name, and the pieces of `arguments` join into JSON."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


def _tool(tool: object, where: str) -> dict[str, Any]:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise bad_field(where, tool, "only tools of type function are supported")
    function = tool.get("function")
    if not isinstance(function, Mapping):
        raise bad_field(f"{where}.function", function, "must be an object")
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise bad_field(f"{where}.function.name", name, "must be 1 to 128 letters, digits, _ . : or -")
    if not isinstance(function.get("parameters"), Mapping | None):
        raise bad_field(f"{where}.function.parameters", function["parameters"], "must be a JSON Schema object")
    try:
        json.dumps(dict(function))
    except (TypeError, ValueError, RecursionError) as error:
        raise bad_field(f"{where}.function", function, f"must be JSON: {error}") from None
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def arguments_schema(name: str, function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes the arguments that it lists and no others, unless its schema has more to say."""
    parameters = function.get("parameters", {})
    if parameters.get("properties") == []:  # PHP and Lua write an empty object so.
        parameters = {**parameters, "properties": {}}
    kind, listed, required = (parameters.get(key) for key in ("type", "properties", "required"))
    if kind is not None and "object" not in (kind if isinstance(kind, list) else [kind]):
        raise RequestError(f"tools: the parameters of {name} must be of type object", param="tools")
    closed = not parameters or (
        _PLAIN_KEYWORDS.issuperset(parameters)
        and isinstance(listed, Mapping)
        and not (isinstance(required, list) and any(not isinstance(key, str) or key not in listed for key in required))
    )
    return {**parameters, "type": "object", **({"additionalProperties": False} if closed else {})}
