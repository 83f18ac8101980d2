"""Anthropic's routes and their body."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Required

from typing_extensions import TypedDict

from trimtab.apis.anthropic.blocks import SystemTurn, TextBlock, Turn, read_messages
from trimtab.apis.anthropic.knobs import BUDGET, MESSAGES, PATH
from trimtab.apis.anthropic.replies import AnthropicMessage, MessageReply, error_shape
from trimtab.apis.anthropic.tools import AnthropicTool, offer
from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, Json
from trimtab.apis.counting import count_prompt
from trimtab.apis.openai.routes import ends_with_assistant_text
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.route import Call, Route, ServedModel, Work, with_any_of
from trimtab.apis.tools import OfferedTools
from trimtab.core.request import Chat, Request
from trimtab.errors import bad_field
from trimtab.knobs.names import REASONING
from trimtab.text.tools import Toolset

_MODES = {"auto": "auto", "any": "required", "none": "none"}


class ToolChoice(TypedDict, total=False):
    type: Required[Literal["auto", "any", "tool", "none"]]
    name: str
    disable_parallel_tool_use: bool


class Thinking(TypedDict, total=False):
    """The dialect reads `budget_tokens`."""

    type: Required[Literal["enabled", "disabled", "adaptive", "between_tools"]]
    display: Any


class OutputConfig(TypedDict, total=False):
    """The dialect reads `format`."""

    effort: str


class MessagesBody(GeneratingBody, total=False):
    messages: Required[Annotated[list[Turn | SystemTurn], NOT_EMPTY]]
    system: str | list[TextBlock]
    tools: list[AnthropicTool]
    tool_choice: ToolChoice
    thinking: Thinking
    output_config: OutputConfig
    chat_template_kwargs: Json


def is_messages_body(body: Mapping[str, Any]) -> bool:
    tools = body.get("tools")
    has_its_tools = isinstance(tools, list) and any(isinstance(tool, dict) and "input_schema" in tool for tool in tools)
    has_its_fields = with_any_of("system", "stop_sequences", "thinking", "output_config")(body)
    return "messages" in body and (has_its_tools or has_its_fields)


def create(body: Body, served: ServedModel) -> Call:
    fields = body.read(MessagesBody)
    return Call([_request(body, fields, served)], MessageReply(served.name), fields.get("stream", False))


def _count_tokens(body: Body, served: ServedModel) -> Work | Call:
    return count_prompt(_request(body, body.read(MessagesBody), served), served)


def _request(body: Body, fields: MessagesBody, served: ServedModel) -> Request:
    _refuse_held_conversations(body)
    offered = OfferedTools(body, schema_key="input_schema")
    for index, tool in enumerate(fields.get("tools", ())):
        offer(offered, f"tools[{index}]", tool)
    pictures = served.new_pictures()
    messages = read_messages(fields.get("system", ""), fields["messages"], offered, body.warnings, pictures)
    toolset = _toolset(offered, fields)
    parsed = MESSAGES.read(body)
    if served.local and not served.stages:
        parsed = _without_thinking(parsed, fields)
        variables = {}
    else:
        variables = _thinking(parsed, fields, served)
    variables |= fields.get("chat_template_kwargs", {})
    [request] = parsed.requests(
        [Chat(messages, toolset, variables, ends_with_assistant_text(messages), pictures or ())]
    )
    body.warnings = list(parsed.warnings)
    return request


def _refuse_held_conversations(body: Body) -> None:
    thread = body.fields.get("thread")
    if isinstance(thread, dict) and thread.get("type") != "create":
        raise bad_field("thread", thread, "is not supported: no thread is kept, so send the whole conversation")
    if (compaction := body.fields.get("compaction")) is not None:
        raise bad_field("compaction", compaction, "is not supported: ask for a summary in a message")


def _effort(fields: MessagesBody) -> str | None:
    """A system message's stands in for the request's."""
    holders: list[Any] = [fields, *fields["messages"]]
    efforts = [holder.get("output_config", {}).get("effort") for holder in holders]
    return next(filter(None, reversed(efforts)), None)


def _thinking(parsed: ParsedKnobs, fields: MessagesBody, served: ServedModel) -> Json:
    """The chat template's variables. Unless it is asked for, thinking is off, so that `content[0]` is the text."""
    kind = fields.get("thinking", {}).get("type")
    effort = _effort(fields)
    if kind == "disabled":
        return {"enable_thinking": False}
    variables: Json = {"reasoning_effort": effort} if effort else {}
    asks_by_knob = parsed.knobs.reasoning_budget_tokens is not None or REASONING in parsed.knobs.stages
    if served.local and not effort:  # An upstream may take no such variable, so its own default stands.
        variables["enable_thinking"] = kind is not None or asks_by_knob
    return variables


def _without_thinking(parsed: ParsedKnobs, fields: MessagesBody) -> ParsedKnobs:
    """For a model that does not reason. `adaptive` and an effort leave that to the model, so they need no warning."""
    if parsed.knobs.spelling("reasoning_budget_tokens") == BUDGET:
        parsed = replace(parsed, knobs=parsed.knobs.replace(reasoning_budget_tokens=None))
    if fields.get("thinking", {}).get("type") == "enabled":
        parsed = replace(parsed, warnings=(*parsed.warnings, "thinking does nothing, since the model does not reason"))
    return parsed


def _toolset(offered: OfferedTools, fields: MessagesBody) -> Toolset | None:
    choice = fields.get("tool_choice", {"type": "auto"})
    mode = _MODES.get(choice["type"]) or {"name": choice.get("name")}
    return offered.toolset(mode, parallel=not choice.get("disable_parallel_tool_use"))


_CREATE = Route(
    "POST",
    PATH,
    create,
    error_shape,
    "Reply to a conversation, as Anthropic does",
    body=MessagesBody,
    dialect=MESSAGES,
    reply=AnthropicMessage,
)
ROUTES = (
    _CREATE,
    replace(_CREATE, path=f"{PATH}/count_tokens", handle=_count_tokens, summary="Count a prompt's tokens", reply=None),
)
