"""The Responses API's kinds of tool. A model knows only functions, so the others are offered to it as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, OtherKind
from trimtab.apis.history import flat_name
from trimtab.apis.openai.chat_tools import FunctionName, ToolMode
from trimtab.apis.openai.custom_tools import InputGrammar, custom_parameters
from trimtab.apis.openai.responses.builtin_tools import BUILTIN_TOOLS, runs_on_client
from trimtab.apis.route import Host
from trimtab.apis.tools import OfferedTools, described
from trimtab.text.tools import Toolset


class _AnyTool(TypedDict, total=False):
    name: Required[str]
    description: str
    defer_loading: bool
    allowed_callers: Any


class FlatFunction(_AnyTool, total=False):
    type: Required[Literal["function"]]
    parameters: Json
    strict: bool
    output_schema: Json


class InputFormat(InputGrammar, total=False):
    type: Required[Literal["text", "grammar"]]


class CustomTool(_AnyTool, total=False):
    """It takes free text."""

    type: Required[Literal["custom"]]
    format: InputFormat


class Namespace(_AnyTool, total=False):
    type: Required[Literal["namespace"]]
    tools: Required[list[FlatFunction | CustomTool]]


class ChosenTool(TypedDict, total=False):
    type: str
    name: str
    namespace: str
    server_label: str
    function: FunctionName  # As a chat has it.


class AllowedSet(TypedDict, total=False):
    type: Required[Literal["allowed_tools"]]
    mode: Literal["auto", "required"]
    tools: Required[list[ChosenTool]]


ResponsesTool: TypeAlias = FlatFunction | CustomTool | Namespace | OtherKind
ResponsesChoice: TypeAlias = ToolMode | AllowedSet | ChosenTool


class ToolEntry(TypedDict, total=False):
    definition: ResponsesTool
    reference: ChosenTool


class ToolUpdate(TypedDict, total=False):
    replace: list[ToolEntry]
    add: list[ToolEntry]
    remove: list[ChosenTool]


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None = None
    kind: str = "function"


def flattened(tools: object) -> object:
    """Some clients send functions as a chat has them."""

    def flat(tool: object) -> object:
        function = tool.get("function") if isinstance(tool, dict) else None
        return {"type": "function", **function} if isinstance(function, dict) else tool

    return list(map(flat, tools)) if isinstance(tools, list) else tools


class ResponsesTools:
    """The request's own tools, and those that its items add, find and remove. `origins` go by the model's names."""

    def __init__(self, body: Body, tools: Sequence[Any], host: Host) -> None:
        self._host = host
        self.origins: dict[str, Origin] = {}
        self._warnings = body.warnings
        self._offered = OfferedTools(body)
        for index, tool in enumerate(tools):
            for place, function, deferred in self._functions(tool, f"tools[{index}]"):
                self._offered.add(place, function, deferred=deferred)

    def add(self, tool: Json, where: str) -> None:
        for place, function, deferred in self._functions(tool, where):
            self._offered.update(place, function, deferred=deferred)

    def found(self, tool: Json, where: str) -> list[str]:
        """The texts that stand for it in the result of a search."""
        texts = []
        for place, function, _ in self._functions(tool, where):
            self._offered.update(place, function, deferred=True)
            texts.append(self._offered.introduce(function["name"]))
        return texts

    def update(self, update: Json, where: str) -> None:
        if "replace" in update:
            self._offered.withdraw(self.origins)
        for chosen in update.get("remove", ()):
            self._offered.withdraw(self._names_in(chosen))
        for key in ("replace", "add"):
            for index, entry in enumerate(update.get(key, ())):
                if "definition" in entry:
                    self.add(entry["definition"], f"{where}.{key}[{index}].definition")
                else:
                    self._offered.restore(self._names_in(entry.get("reference", {})))

    def toolset(self, choice: Any, parallel: bool | None) -> Toolset | None:
        if isinstance(choice, dict) and "tools" in choice:
            self._offered.keep_only([name for chosen in choice["tools"] for name in self._names_in(chosen)])
            choice = choice.get("mode")
        elif isinstance(choice, dict):
            choice = {"type": choice.get("type"), "name": _name_in(choice)}
        return self._offered.toolset(choice, parallel)

    def _names_in(self, chosen: Json) -> list[str]:
        if chosen.get("type") == "namespace":
            return [name for name, origin in self.origins.items() if origin.namespace == chosen.get("name")]
        return [_name_in(chosen)]

    def _functions(self, tool: Json, where: str) -> list[tuple[str, Json, bool]]:
        """Each with its place, and whether it is deferred."""
        if tool["type"] == "namespace":
            repeated = len(tool["tools"]) * len(tool["name"] + tool.get("description", ""))  # Each member has both.
            self._host.check_limit("grammar_size", repeated, f"{where} comes to {{}} characters", param=where)
            members = enumerate(tool["tools"])
            return [self._function(member, f"{where}.tools[{index}]", tool) for index, member in members]
        if tool["type"] in ("function", "custom"):
            return [self._function(tool, where, {})]
        if runs_on_client(tool):
            return [self._function(_defined(tool), where, {})]
        self._offered.skip(where, tool)
        return []

    def _function(self, tool: Json, where: str, namespace: Json) -> tuple[str, Json, bool]:
        name = flat_name(tool["name"], namespace.get("name"))
        self.origins[name] = Origin(tool["name"], namespace.get("name"), tool["type"])
        parameters = tool.get("parameters")
        if tool["type"] == "custom":
            parameters = custom_parameters(tool.get("format", {}), where, self._warnings)
        description = described(
            namespace.get("description"), tool.get("description"), Returns=tool.get("output_schema")
        )
        function = {"name": name, "description": description, "parameters": parameters, "strict": tool.get("strict")}
        return where, function, bool(tool.get("defer_loading") or namespace.get("defer_loading"))


def _defined(tool: Json) -> Json:
    """A built-in tool, with what a function has. A client's search may bring its own description and parameters."""
    builtin = BUILTIN_TOOLS[tool["type"]]
    environment = tool.get("environment")
    skills = environment.get("skills") if isinstance(environment, dict) else None
    return {
        "type": tool["type"],
        "name": tool["type"],
        "description": described(tool.get("description") or builtin.description, Skills=skills),
        "parameters": tool.get("parameters") or builtin.parameters,
    }


def _name_in(chosen: Json) -> str:
    """A tool that has no name goes by its type."""
    kind = chosen.get("type", "function")
    if kind not in ("function", "custom"):
        return str(kind)
    return flat_name(chosen.get("function", chosen).get("name", ""), chosen.get("namespace"))
