"""The items of a conversation in the Responses API: their types, and how they become a chat."""

from __future__ import annotations

import json
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json, OtherKind
from trimtab.apis.history import MessageHistory, flat_name
from trimtab.apis.openai.responses.builtin_tools import BUILTIN_TOOLS
from trimtab.apis.openai.responses.tools import ResponsesTool, ResponsesTools, ToolUpdate
from trimtab.apis.openai.routes import RefusalPart
from trimtab.core.content import Content, holds_text, payload_of
from trimtab.core.messages import without_repeats
from trimtab.errors import bad_field
from trimtab.text.tools import TEXT_ARGUMENT

_RESULTS = ("result", "results", "output", "outputs", "error", "tools")  # Where a hosted call has what came of it.
_ORDINARY_STATES = (None, "completed")


class ItemText(TypedDict, total=False):
    type: Required[Literal["input_text", "output_text", "text"]]
    text: Required[str]
    annotations: Any
    logprobs: Any
    parsed: Any
    prompt_cache_breakpoint: Any


Part: TypeAlias = ItemText | RefusalPart | OtherKind


class ReasoningText(TypedDict, total=False):
    type: str
    text: Required[str]


class _AnyItem(TypedDict, total=False):
    id: str
    status: str


class MessageItem(_AnyItem, total=False):
    type: Literal["message"]
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: Required[str | list[Part]]
    phase: Any


class AgentText(TypedDict):
    """What a model wrote in a call. OpenAI would have encrypted it, and Trimtab does not."""

    type: Required[Literal["encrypted_content"]]
    encrypted_content: Required[str]


class AgentItem(_AnyItem, total=False):
    """One of Codex's agents writes to another. The text names them both."""

    type: Required[Literal["agent_message"]]
    content: Required[list[AgentText | Part]]
    author: Any
    recipient: Any


class ReasoningItem(_AnyItem, total=False):
    type: Required[Literal["reasoning"]]
    content: list[ReasoningText]
    summary: list[ReasoningText]
    encrypted_content: Any


class CallItem(_AnyItem, total=False):
    type: Required[Literal["function_call", "custom_tool_call"]]
    call_id: str
    name: Required[str]
    namespace: str
    arguments: str | Json  # A function's,
    input: str  # and a custom tool's.
    parsed_arguments: Any
    caller: Any


class OutputItem(_AnyItem, total=False):
    type: Required[Literal["function_call_output", "custom_tool_call_output"]]
    call_id: str
    name: str
    namespace: str
    output: Required[str | list[Part]]
    caller: Any


class ToolsItem(_AnyItem, total=False):
    type: Required[Literal["additional_tools", "tool_search_output"]]
    tools: Required[list[ResponsesTool]]
    role: Any
    call_id: str
    execution: Any


class ReasoningOptions(TypedDict, total=False):
    effort: str
    context: Any  # Which past reasoning is shown is the chat template's to say.


class TextOptions(TypedDict, total=False):
    format: Json


class UpdateItem(_AnyItem, total=False):
    """Its settings stand in for the request's own."""

    type: Required[Literal["configuration_update"]]
    reasoning: ReasoningOptions
    text: TextOptions
    tools: ToolUpdate


class ItemReference(TypedDict):
    type: Required[Literal["item_reference"]]
    id: Required[str]


Item: TypeAlias = (
    MessageItem | AgentItem | ReasoningItem | CallItem | OutputItem | ToolsItem | UpdateItem | ItemReference | Json
)


class ItemReader:
    """Reads items into `history`, and the tools among them into `tools`."""

    def __init__(self, tools: ResponsesTools) -> None:
        self.history = MessageHistory()
        self.effort: str | None = None
        self.format: Json | None = None
        self._tools = tools

    def read(self, item: Json, where: str) -> None:
        history = self.history
        match item.get("type", "message"):
            case "message":
                self._say(item["role"], Content().add(item["content"], f"{where}.content"))
            case "agent_message":
                self._say("user", Content().add(list(map(_in_the_clear, item["content"])), f"{where}.content"))
            case "reasoning":
                self._think(item)
            case "function_call":
                history.call(item.get("call_id"), _name(item), item.get("arguments"))
            case "custom_tool_call":
                history.call(item.get("call_id"), _name(item), {TEXT_ARGUMENT: item.get("input", "")})
            case "function_call_output" | "custom_tool_call_output":
                content = Content().add(item["output"], f"{where}.output")
                history.answer(item.get("call_id"), content, _name(item) if "name" in item else None)
            case "additional_tools":
                for index, tool in enumerate(item["tools"]):
                    self._tools.add(tool, f"{where}.tools[{index}]")
            case "tool_search_output":
                found = [self._tools.found(tool, f"{where}.tools[{index}]") for index, tool in enumerate(item["tools"])]
                history.answer(item.get("call_id"), Content([text for texts in found for text in texts]))
            case "configuration_update":
                self.effort = item.get("reasoning", {}).get("effort", self.effort)
                self.format = item.get("text", {}).get("format", self.format)
                self._tools.update(item.get("tools", {}), f"{where}.tools")
            case "current_time_reminder" | "reasoning_deadline":
                self._say("developer", Content().add_record(payload_of(item), where))
            case "compaction_trigger":
                raise bad_field(f"{where}.type", item["type"], "is not supported: ask for a summary in a message")
            case str(kind) if kind.endswith("_call_output") or kind in ("program_output", "mcp_approval_response"):
                identity = item.get("call_id") or item.get("approval_request_id") or item.get("id")
                history.answer(identity, _outcome(payload_of(item), item, where))
            case str(kind) if _is_other_call(item, kind):
                self._other_call(item, where)
            case _:
                history.leave_out(item, where)

    def _say(self, role: str, content: Content) -> None:
        """An assistant's text joins the reasoning or the calls before it."""
        last = self.history.open
        if role != "assistant" or (last and last.content.texts and not last.tool_calls):
            self.history.close()
        self.history.message(role).content.add(content, "")

    def _think(self, item: Json) -> None:
        """Some clients send back only the summary."""
        last = self.history.open
        if last and (last.content.texts or last.tool_calls):
            self.history.close()
        texts = ["\n\n".join(part["text"] for part in item.get(key, ())) for key in ("content", "summary")]
        self.history.think(without_repeats(texts))

    def _other_call(self, item: Json, where: str) -> None:
        """To a built-in tool, or to a hosted one, whose item holds its result too."""
        name = item["type"].removesuffix("_call")
        arguments: Any = payload_of(item)
        results = {key: arguments.pop(key) for key in _RESULTS if key in arguments}
        if name in BUILTIN_TOOLS:
            arguments = arguments.get(BUILTIN_TOOLS[name].arguments_key, {})
        elif name == "mcp":
            name = flat_name(str(arguments.get("name")), arguments.get("server_label"))
            arguments = arguments.get("arguments", {})
        elif name == "image_generation" and results.get("result"):
            results["result"] = {"type": "image"}
        identity = item.get("call_id") or item.get("id")
        self.history.call(identity, name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        if results or not ("call_id" in item or name in (*BUILTIN_TOOLS, "mcp_approval_request")):
            self.history.answer(identity, _outcome(results, item, where))


def _name(item: Json) -> str:
    return flat_name(item["name"], item.get("namespace"))


def _in_the_clear(part: Json) -> Json:
    return {"type": "text", "text": part["encrypted_content"]} if part["type"] == "encrypted_content" else part


def _is_other_call(item: Json, kind: str) -> bool:
    is_call = kind.endswith("_call") or kind in ("program", "mcp_list_tools", "mcp_approval_request")
    return is_call and ("call_id" in item or holds_text(payload_of(item)))


def _outcome(results: Json, item: Json, where: str) -> Content:
    """The status is shown if it is news, or all that there is."""
    status = item.get("status")
    if status not in _ORDINARY_STATES or not results:
        results = {"status": status, **results}
    if results.keys() == {"output"}:
        return Content().add_record(results["output"], f"{where}.output")
    return Content().add_record(results, where)
