"""The tools of a chat completion: their types, and the toolset and the reply that they ask for."""

from __future__ import annotations

from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, OtherKind
from trimtab.apis.openai.call_forms import CustomCallReply, FunctionCallReply
from trimtab.apis.openai.custom_tools import InputGrammar, custom_parameters
from trimtab.apis.openai.replies import ChatReply
from trimtab.apis.tools import OfferedTools
from trimtab.errors import bad_field
from trimtab.text.tools import Toolset

ToolMode: TypeAlias = Literal["auto", "none", "required"]


class FunctionTool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[Json]  # All of it is shown to the model.
    cache_control: Any


class CustomFormat(TypedDict, total=False):
    type: Required[Literal["text", "grammar"]]
    grammar: InputGrammar


class CustomDefinition(TypedDict, total=False):
    name: Required[str]
    description: str
    format: CustomFormat


class FunctionName(TypedDict, total=False):
    name: str


class NamedTool(FunctionName, total=False):
    type: str
    function: FunctionName
    custom: FunctionName


class AllowedTools(TypedDict, total=False):
    mode: Literal["auto", "required"]
    tools: Required[list[NamedTool]]


class AllowedChoice(TypedDict):
    type: Required[Literal["allowed_tools"]]
    allowed_tools: Required[AllowedTools]


class ToolFields(TypedDict, total=False):
    tools: list[FunctionTool | OtherKind]
    tool_choice: ToolMode | NamedTool | AllowedChoice
    parallel_tool_calls: bool
    # What OpenAI had before tools.
    functions: list[Json]
    function_call: Literal["auto", "none"] | FunctionName


def read_tools(body: Body, fields: ToolFields, model: str, *, include_usage: bool) -> tuple[Toolset | None, ChatReply]:
    offered = OfferedTools(body)
    if functions := fields.get("functions"):
        if fields.get("tools"):
            raise bad_field("functions", functions, "cannot be combined with tools; send them all as tools")
        for index, function in enumerate(functions):
            offered.add(f"functions[{index}]", function)
        toolset = offered.toolset(fields.get("function_call", fields.get("tool_choice")), parallel=False)
        return toolset, FunctionCallReply(model, include_usage=include_usage)

    custom_names = []
    tool: Any
    for index, tool in enumerate(fields.get("tools", ())):
        place = f"tools[{index}]"
        if tool.get("type", "function") == "function":
            offered.add(f"{place}.function", tool["function"])
        elif tool["type"] == "custom" and tool.keys() != {"type"}:
            function = _custom_function(body, tool.get("custom"), f"{place}.custom")
            offered.add(f"{place}.custom", function)
            custom_names.append(function["name"])
        else:
            offered.skip(place, tool)
    choice: Any = fields.get("tool_choice", fields.get("function_call"))
    if isinstance(choice, dict) and (allowed := choice.get("allowed_tools")):
        offered.keep_only(list(map(_name_in, allowed["tools"])))
        choice = allowed.get("mode")
    elif isinstance(choice, dict) and "custom" in choice:
        choice = choice["custom"]
    toolset = offered.toolset(choice, fields.get("parallel_tool_calls"))
    if custom_names:
        return toolset, CustomCallReply(model, custom_names, include_usage=include_usage)
    return toolset, ChatReply(model, include_usage=include_usage)


def _custom_function(body: Body, given: object, where: str) -> Json:
    custom = body.check(given, CustomDefinition, where)
    parameters = custom_parameters(custom.get("format", {}).get("grammar", {}), where, body.warnings)
    return {"name": custom["name"], "description": custom.get("description"), "parameters": parameters}


def _name_in(chosen: Any) -> str:
    return str((chosen.get("function") or chosen.get("custom") or chosen).get("name", chosen.get("type")))
