"""The Responses API's kinds of tool. A model knows only functions, so the others are offered to it as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json
from trimtab.apis.openai.routes import FunctionName, OtherTool, ToolMode
from trimtab.apis.tools import OfferedTools
from trimtab.errors import bad_field
from trimtab.text.tools import Toolset

CUSTOM_ARGUMENT = "input"  # The one parameter of the function that stands for a custom tool.


class _AnyTool(TypedDict, total=False):
    name: Required[str]
    description: str
    defer_loading: Any  # There is no tool search, so every tool is shown from the start.
    allowed_callers: Any


class FlatFunction(_AnyTool, total=False):
    type: Required[Literal["function"]]
    parameters: Json
    strict: bool
    output_schema: Any


class InputFormat(TypedDict, total=False):
    type: Required[Literal["text", "grammar"]]
    syntax: Literal["lark", "regex"]
    definition: str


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
    function: FunctionName  # As a chat has it.


class AllowedSet(TypedDict, total=False):
    type: Required[Literal["allowed_tools"]]
    mode: Literal["auto", "required"]
    tools: Required[list[ChosenTool]]


ResponsesTool: TypeAlias = FlatFunction | CustomTool | Namespace | OtherTool
ResponsesChoice: TypeAlias = ToolMode | AllowedSet | ChosenTool


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    """The text of a call to a custom tool: as much as there is, if the call was cut short."""
    from pydantic_core import from_json  # Here, so that commands start without it.

    try:
        return str(from_json(arguments, allow_partial="trailing-strings").get(CUSTOM_ARGUMENT, ""))
    except (ValueError, AttributeError):
        return arguments


def flattened(tools: object) -> object:
    """Some clients send functions as a chat has them."""

    def flat(tool: object) -> object:
        function = tool.get("function") if isinstance(tool, dict) else None
        return {"type": "function", **function} if isinstance(function, dict) else tool

    return list(map(flat, tools)) if isinstance(tools, list) else tools


def read_tools(
    body: Body, tools: Sequence[Any], choice: Any, parallel: bool | None
) -> tuple[Toolset | None, dict[str, Origin]]:
    """The functions to offer, and the origin of each by its name."""
    offered = OfferedTools(body)
    origins = {}

    def offer(place: str, tool: Json, namespace: Json) -> None:
        origin = Origin(tool["name"], namespace.get("name"), tool["type"] == "custom")
        name = flat_name(origin.name, origin.namespace)
        if name in origins:
            raise bad_field(f"{place}.name", origin.name, "two tools have the same name")
        origins[name] = origin
        function = _as_function(tool, place, body) if origin.is_custom else tool
        description = "\n".join(filter(None, (namespace.get("description"), function.get("description"))))
        shown = {key: function.get(key) for key in ("parameters", "strict")}
        offered.add(place, {"name": name, "description": description or None, **shown})

    for index, tool in enumerate(tools):
        if tool["type"] == "namespace":
            for inner, member in enumerate(tool["tools"]):
                offer(f"tools[{index}].tools[{inner}]", member, tool)
        elif tool["type"] in ("function", "custom"):
            offer(f"tools[{index}]", tool, {})
        else:
            offered.skip(tool["type"])
    if isinstance(choice, dict) and "tools" in choice:
        offered.keep_only(list(map(_name_in, choice["tools"])))
        choice = choice.get("mode")
    elif isinstance(choice, dict):
        choice = choice | {"name": _name_in(choice)}
    return offered.toolset(choice, parallel), origins


def _name_in(chosen: Json) -> str:
    return flat_name(chosen.get("function", chosen).get("name", ""), chosen.get("namespace"))


def _as_function(tool: Json, place: str, body: Body) -> Json:
    form = tool.get("format", {})
    text: Json = {"type": "string"}
    if definition := form.get("definition"):
        if form.get("syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
        else:
            text["description"] = f"Text that follows this Lark grammar:\n{definition}"
            body.warnings.append(f"the Lark grammar in {place}.format is shown to the model, and not enforced")
    parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
    return {"description": tool.get("description"), "parameters": parameters}
