"""The body of OpenAI's Responses API, and how it becomes a chat."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, Json
from trimtab.apis.dialect import Unsupported, alias
from trimtab.apis.openai.knobs import OPENAI, response_format
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.openai.response_reply import ResponseReply
from trimtab.apis.openai.routes import NamedTool, ToolMode
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.values import ONE_CHOICE
from trimtab.core.messages import Message, checked_messages
from trimtab.core.request import Chat
from trimtab.errors import brief
from trimtab.text.tools import Toolset

_LOGPROBS = "message.output_text.logprobs"
_STATELESS = Unsupported("responses are never stored; send the whole conversation as input")

RESPONSES = OPENAI.with_rows(
    response_format("text.format", write=None),
    alias("top_logprobs", "logprobs"),
    unsupported={
        **OPENAI.unsupported,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "background": _STATELESS._replace(off=(False,)),
        "prompt": Unsupported("there are no stored prompts; send instructions and input"),
        "truncation": Unsupported("input that is too long is refused", ("disabled",)),
        "text.verbosity": OPENAI.unsupported["verbosity"],
        "reasoning.summary": Unsupported("the reasoning itself is returned", ("auto",)),
        "n": ONE_CHOICE,
    },
    harmless=(*OPENAI.harmless, "max_tool_calls"),  # It counts only hosted tools.
)


class ItemText(TypedDict, total=False):
    type: Required[Literal["input_text", "output_text", "text"]]
    text: Required[str]
    annotations: Any
    logprobs: Any
    parsed: Any


class ReasoningText(TypedDict, total=False):
    type: str
    text: Required[str]


class _AnyItem(TypedDict, total=False):
    id: str
    status: str


class MessageItem(_AnyItem, total=False):
    type: Literal["message"]
    role: Required[Literal["system", "developer", "user", "assistant"]]
    content: Required[str | list[ItemText]]
    phase: Any


class ReasoningItem(_AnyItem, total=False):
    type: Required[Literal["reasoning"]]
    content: list[ReasoningText]
    summary: Any
    encrypted_content: Any


class CallItem(_AnyItem, total=False):
    type: Required[Literal["function_call"]]
    call_id: str
    name: Required[str]
    arguments: str | Json
    parsed_arguments: Any


class OutputItem(_AnyItem, total=False):
    type: Required[Literal["function_call_output"]]
    call_id: str
    name: str
    output: Required[str | list[ItemText]]


Item: TypeAlias = MessageItem | ReasoningItem | CallItem | OutputItem


class ReasoningOptions(TypedDict, total=False):
    effort: str


class OpenObject(TypedDict):
    """The dialect reads its fields, by their dotted paths."""


class ResponsesBody(GeneratingBody, total=False):
    input: Required[str | Annotated[list[Item], NOT_EMPTY]]
    instructions: str
    tools: list[Json]
    tool_choice: ToolMode | NamedTool
    parallel_tool_calls: bool
    include: list[str]
    reasoning: ReasoningOptions
    text: OpenObject
    stream_options: OpenObject


def respond(body: Body, served: ServedModel) -> Call:
    fields = body.read(ResponsesBody)
    items = fields["input"]
    messages = _messages([{"role": "user", "content": items}] if isinstance(items, str) else items)
    if instructions := fields.get("instructions"):
        messages.insert(0, {"role": "system", "content": instructions})
    tools = list(map(_chat_tool, fields.get("tools", [])))
    toolset = Toolset.checked(tools, fields.get("tool_choice"), fields.get("parallel_tool_calls"))
    included = fields.get("include", [])
    if others := [name for name in included if name != _LOGPROBS]:
        body.warnings.append(f"there is nothing to include for {brief(others)}")
    parsed = RESPONSES.read(body)
    if _LOGPROBS in included and parsed.knobs.logprobs is None:
        parsed = replace(parsed, knobs=parsed.knobs.replace(logprobs=0))
    effort = fields.get("reasoning", {}).get("effort")
    chat = Chat(messages, toolset, {"reasoning_effort": effort} if effort else {})
    return Call(parsed.requests([chat]), ResponseReply(served.name, body.fields), fields.get("stream", False))


def _chat_tool(tool: Json) -> Json:
    if tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _messages(items: list[Item]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[Message] = []
    for single in checked_messages(list(map(_message, items))):
        last = messages[-1] if messages else {}
        only_reasons = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
        if single["role"] == last.get("role") == "assistant" and (only_reasons or "tool_calls" in single):
            last["content"] += single["content"]
            if calls := single.get("tool_calls"):
                last.setdefault("tool_calls", []).extend(calls)
        else:
            messages.append(single)
    return messages


def _message(item: Any) -> Json:
    match item.get("type"):
        case "function_call":
            function = {"name": item["name"], "arguments": item.get("arguments")}
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item["output"]}
        case "reasoning":
            return {"role": "assistant", "reasoning_content": "".join(part["text"] for part in item.get("content", ()))}
    return {"role": item["role"], "content": item["content"]}


ROUTES = (
    Route(
        "POST", "/v1/responses", respond, error_shape, "Reply to a conversation", body=ResponsesBody, dialect=RESPONSES
    ),
)
