"""Anthropic's messages, which are lists of blocks: their types, and to and from a chat's messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.rows import Several
from trimtab.core.messages import checked_messages
from trimtab.errors import bad_field, brief
from trimtab.text.messages import Message

# Claude Code opens its system prompt with this block. It is for billing, and some versions change it on every request.
_ATTRIBUTION = "x-anthropic-billing-header:"
_NOT_TEXT = ("image", "document", "search_result", "container_upload")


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
    type: Required[Literal["tool_use"]]
    id: str
    name: Required[str]
    input: Json | str
    caller: Any


class ToolReferenceBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_reference"]]
    tool_name: Required[str]


class ToolResultBlock(_AnyBlock, total=False):
    type: Required[Literal["tool_result"]]
    tool_use_id: str
    content: str | list[TextBlock | ToolReferenceBlock]
    is_error: bool


Block: TypeAlias = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | Json


class Turn(TypedDict, total=False):
    role: Required[Literal["user", "assistant", "system"]]
    content: Required[str | list[Block]]


def read_messages(system: str | Sequence[TextBlock], turns: Sequence[Turn], warnings: list[str]) -> list[Message]:
    reader = _TurnReader()
    texts = [system] if isinstance(system, str) else [block["text"] for block in system]
    if prompt := "\n".join(text for text in texts if not text.startswith(_ATTRIBUTION)):
        reader.messages.append({"role": "system", "content": prompt})
    for index, turn in enumerate(turns):
        reader.read(turn, f"messages[{index}].content")
    if reader.skipped:
        warnings.append(f"blocks of the type {brief(sorted(reader.skipped))[1:-1]} were left out of the conversation")
    return checked_messages(reader.messages)


class _TurnReader:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.skipped: set[str] = set()  # What only a hosted tool leaves behind, such as a web search.
        self._tool_names: dict[str | None, str] = {}

    def read(self, turn: Turn, where: str) -> None:
        """Each result of a tool becomes a message of its own, before the rest of its turn."""
        content = turn["content"]
        blocks: Sequence[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
        texts = []
        thoughts = []
        calls = []
        results = []
        for index, block in enumerate(blocks):
            match block["type"]:
                case "text":
                    texts.append(block["text"])
                case "thinking" | "redacted_thinking":
                    thoughts.append(block.get("thinking", ""))
                case "tool_use":
                    calls.append(self._call(block))
                case "tool_result":
                    results.append(self._result(block))
                case kind if kind in _NOT_TEXT:
                    raise bad_field(f"{where}[{index}].type", kind, "is not supported; only text is")
                case kind:
                    self.skipped.add(str(kind))
        self.messages += results
        if texts or calls or not results:
            message = {"role": turn["role"], "content": "\n".join(texts), "tool_calls": calls}
            self.messages.append(message | {"reasoning_content": "".join(thoughts) or None})

    def _call(self, block: ToolUseBlock) -> Json:
        self._tool_names[block.get("id")] = block["name"]
        return {"id": block.get("id"), "function": {"name": block["name"], "arguments": block.get("input")}}

    def _result(self, block: ToolResultBlock) -> Json:
        content: Any = block.get("content", "")
        if not isinstance(content, str):
            content = "\n".join(part.get("text", part.get("tool_name")) for part in content)
        if block.get("is_error"):  # No chat template has a place for the flag.
            content = f"Error: {content}"
        identity = block.get("tool_use_id")
        return {"role": "tool", "tool_call_id": identity, "name": self._tool_names.get(identity), "content": content}


def write_messages(messages: Sequence[Message]) -> Several:
    """All system messages become `system`, and neighbours of one role one turn."""
    turns: list[Json] = []
    for message in messages:
        if message["role"] == "system":
            continue
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks_of(message)
    system = "\n".join(message["content"] for message in messages if message["role"] == "system")
    return Several(system=system or None, messages=turns)


def _blocks_of(message: Message) -> list[Block]:
    """Past reasoning is left out, since Anthropic takes back only what it has signed."""
    if message["role"] == "tool":
        identity = message.get("tool_call_id", "call_0")
        return [{"type": "tool_result", "tool_use_id": identity, "content": message["content"]}]
    blocks: list[Block] = [{"type": "text", "text": message["content"]}] if message["content"] else []
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        identity = call.get("id", f"call_{index}")
        blocks.append({"type": "tool_use", "id": identity, "name": function["name"], "input": function["arguments"]})
    return blocks
