"""Anthropic's messages, which are lists of blocks: their types, and how they become a chat's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.anthropic.tools import AnthropicTool, offer
from trimtab.apis.body import Json, OtherKind
from trimtab.apis.history import MessageHistory, flat_name
from trimtab.apis.tools import OfferedTools
from trimtab.core.content import Content, payload_of
from trimtab.core.pictures import Picture
from trimtab.errors import bad_field
from trimtab.text.messages import Message

# Claude Code opens its system prompt with this. It is for billing, and some versions change it on every request.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:( *\w+=[^;\s]*;?)*\s*")
_ATTACHMENTS = ("image", "document", "search_result", "container_upload")
_STATES = {"failed": "Error: ", "running": "Still running: "}  # No chat template has a place for a result's state.


class _AnyBlock(TypedDict, total=False):
    cache_control: Any  # Every prompt is cached.


class TextBlock(_AnyBlock, total=False):
    type: Required[Literal["text"]]
    text: Required[str]
    citations: Any
    parsed_output: Any


class ThinkingBlock(_AnyBlock, total=False):
    type: Required[Literal["thinking", "redacted_thinking"]]
    thinking: str
    signature: Any
    data: Any


class ToolUseBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_use", "mcp_tool_use"]]
    id: str
    name: Required[str]
    toolset_name: str
    server_name: str
    input: Json | str
    caller: Any


class ToolReferenceBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_reference"]]
    tool_name: Required[str]


class ToolResultBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_result", "mcp_tool_result"]]
    tool_use_id: str
    content: str | list[TextBlock | ToolReferenceBlock | OtherKind]
    is_error: bool
    status: Literal["running", "completed", "failed"]
    toolset_name: Any


class ChangedTool(TypedDict, total=False):
    """A definition, or a reference: to one of the request's tools, or to a hosted server's."""

    type: Required[str]
    definition: AnthropicTool
    name: str
    server_name: str


class ToolChangeBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_addition", "tool_removal"]]
    tool: Required[ChangedTool]


class CompactionBlock(_AnyBlock, total=False):
    """It has no content if the compaction failed."""

    type: Required[Literal["compaction"]]
    content: str
    tool_changes: list[ToolChangeBlock]
    encrypted_content: Any
    signature: Any


Block: TypeAlias = (
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChangeBlock | CompactionBlock | OtherKind
)


class TurnConfig(TypedDict, total=False):
    effort: str


class Turn(TypedDict, total=False):
    role: Required[Literal["user", "assistant"]]
    content: Required[str | list[Block]]


class SystemTurn(TypedDict, total=False):
    role: Required[Literal["system"]]
    content: str | list[Block]
    output_config: TurnConfig
    clear_at: Literal["next_user_message", "never"]


def read_messages(
    system: str | Sequence[TextBlock],
    turns: Sequence[Any],
    offered: OfferedTools,
    warnings: list[str],
    pictures: list[Picture] | None,
) -> list[Message]:
    """`offered` are the request's tools, which the conversation may introduce and change."""
    reader = _TurnReader(offered)
    texts = [system] if isinstance(system, str) else [block["text"] for block in system]
    if prompt := [rest for text in texts if (rest := _ATTRIBUTION.sub("", text))]:
        reader.history.message("system").content.texts += prompt
    last_user = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    for index, turn in enumerate(turns):
        is_cleared = turn.get("clear_at") == "next_user_message" and index < last_user
        reader.read(turn, f"messages[{index}].content", is_cleared=is_cleared)
    return reader.history.checked(warnings, pictures)


class _TurnReader:
    def __init__(self, offered: OfferedTools) -> None:
        self.history = MessageHistory()
        self._offered = offered
        self._tool_names: dict[str, str] = {}

    def read(self, turn: Json, where: str, *, is_cleared: bool) -> None:
        role = turn["role"]
        content = turn.get("content", ())
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        placed = [(block, f"{where}[{index}]") for index, block in enumerate(blocks)]
        self.history.close()
        if is_cleared:
            placed = [(block, place) for block, place in placed if block["type"] != "text"]
        elif not placed and role != "system":
            self.history.message(role)
        if role == "user":
            placed = self._after_results(placed)
        for block, place in placed:
            self._read_block(block, role, place)

    def _after_results(self, placed: list[tuple[Json, str]]) -> list[tuple[Json, str]]:
        """Reads a user's results, which must come straight after their calls, and returns the other blocks."""
        others = [(block, place) for block, place in placed if not _is_result(block)]
        for block, place in placed:
            if _is_result(block):
                self._result(block, place)
        if len(others) == len(placed) or any(block["type"] not in _ATTACHMENTS for block, _ in others):
            return others
        for block, place in others:  # The user says nothing, so they are the tool's, as a PDF that it read is.
            self.history.messages[-1].content.add_part(block, place)
        return []

    def _read_block(self, block: Json, role: str, where: str) -> None:
        history = self.history
        match block["type"]:
            case kind if kind == "text" or kind in _ATTACHMENTS:
                history.message(role).content.add_part(block, where)
            case "thinking" | "redacted_thinking":
                history.think(block.get("thinking", ""), role)
            case "tool_use" | "mcp_tool_use" | "server_tool_use" if "name" in block:
                self._call(block, where)
            case _ if _is_result(block):
                self._result(block, where)
            case "compaction":
                if summary := block.get("content"):
                    history.message(role).content.texts.append(summary)
                for index, change in enumerate(block.get("tool_changes", ())):
                    self._change_tools(change, f"{where}.tool_changes[{index}]")
            case "tool_addition" | "tool_removal":
                self._change_tools(block, where)
            case "mcp_tool_listing":
                history.message(role).content.add_record(payload_of(block), where)
            case "fallback":  # It marks where one of Anthropic's models took over from another.
                pass
            case _:
                history.leave_out(block, where)

    def _call(self, block: Json, where: str) -> None:
        if not isinstance(block.get("input"), dict | str | None):
            raise bad_field(f"{where}.input", block["input"], "must be an object")
        name = flat_name(str(block["name"]), block.get("server_name") or block.get("toolset_name"))
        self._tool_names[str(block.get("id"))] = name
        self.history.call(block.get("id"), name, block.get("input"))

    def _result(self, block: Json, where: str) -> None:
        given = block.get("content", "")
        content = Content()
        if block["type"] not in ("tool_result", "mcp_tool_result"):  # A hosted tool's, each with a shape of its own.
            payload = payload_of(block)
            content.add_record(given if payload.keys() <= {"content"} else payload, f"{where}.content")
        elif isinstance(given, str):
            content.texts.append(given)
        else:
            for index, part in enumerate(given):
                if part["type"] == "tool_reference":
                    content.texts.append(self._offered.introduce(part["tool_name"]))
                else:
                    content.add_part(part, f"{where}.content[{index}]")
        state = _STATES.get("failed" if block.get("is_error") else str(block.get("status")), "")
        identity = block.get("tool_use_id")
        content.texts = [state + content.text]
        self.history.answer(identity, content, self._tool_names.get(str(identity)))

    def _change_tools(self, block: Json, where: str) -> None:
        tool = block["tool"]
        if "definition" in tool:
            offer(self._offered, f"{where}.tool.definition", tool["definition"], replacing=True)
        elif "name" in tool and "server_name" not in tool:
            change = self._offered.restore if block["type"] == "tool_addition" else self._offered.withdraw
            change([tool["name"]])


def _is_result(block: Json) -> bool:
    return bool(block["type"].endswith("tool_result"))
