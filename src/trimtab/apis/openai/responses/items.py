"""The items of a conversation in the Responses API: their types, keeping them, and how they become a chat."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.responses.replies import ResponseObject
from trimtab.apis.openai.responses.tools import CUSTOM_ARGUMENT, flat_name
from trimtab.apis.openai.routes import RefusalPart, text_of
from trimtab.apis.store import Store
from trimtab.core.messages import checked_messages
from trimtab.errors import RequestError, brief
from trimtab.text.messages import Message


class ItemText(TypedDict, total=False):
    type: Required[Literal["input_text", "output_text", "text"]]
    text: Required[str]
    annotations: Any
    logprobs: Any
    parsed: Any
    prompt_cache_breakpoint: Any


class ReasoningText(TypedDict, total=False):
    type: str
    text: Required[str]


class _AnyItem(TypedDict, total=False):
    id: str
    status: str


class MessageItem(_AnyItem, total=False):
    type: Literal["message"]
    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: Required[str | list[ItemText | RefusalPart]]
    phase: Any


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
    output: Required[str | list[ItemText]]


class ItemReference(TypedDict):
    type: Required[Literal["item_reference"]]
    id: Required[str]


Item: TypeAlias = MessageItem | ReasoningItem | CallItem | OutputItem | ItemReference | Json


def keep(store: Store, response: ResponseObject, conversation: Sequence[Json]) -> bool:
    """Each response holds its whole conversation, so that it outlives those before it."""
    kept = store.put(response["id"], {"response": response, "conversation": [*conversation, *response["output"]]})
    for item in response["output"] if kept else ():
        store.put(item["id"], {"item": item})
    return kept


def recall(store: Store | None, identity: str, part: str, where: str, status: int = 400) -> Any:
    """One `part` of what `keep` stored. `where` is the field that named it."""
    stored = store.get(identity) if store else None
    if stored is not None and part in stored:
        return stored[part]
    if store is None:
        why = "this server stores nothing (--no-store)"
    else:
        why = "responses are kept in memory, until a restart or until newer ones need the room (--limit-stored-bytes)"
    advice = "Send the whole conversation as input, with store set to false"
    code = "previous_response_not_found" if where == "previous_response_id" else "not_found"
    raise RequestError(
        f"{where}: {brief(identity)} was not found; {why}. {advice}", param=where, code=code, status=status
    )


def resolved(items: Sequence[Any], store: Store | None) -> list[Json]:
    """With each reference replaced by its item."""
    return [
        recall(store, item["id"], "item", f"input[{index}].id") if item.get("type") == "item_reference" else item
        for index, item in enumerate(items)
    ]


def messages_of(items: Sequence[Json], warnings: list[str]) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[Json] = []
    skipped: set[str] = set()
    for item in items:
        message = _message(item)
        if message is None:
            skipped.add(str(item["type"]))
        elif messages and _continues(messages[-1], message):
            messages[-1]["content"] += message["content"]
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    if skipped:
        warnings.append(f"items of the type {brief(sorted(skipped))[1:-1]} were left out of the conversation")
    if not messages:
        raise RequestError("input must hold at least one message", param="input")
    return checked_messages(messages)


def _continues(last: Json, message: Json) -> bool:
    if last["role"] != "assistant" or message["role"] != "assistant" or "reasoning_content" in message:
        return False
    only_reasons = not last["content"] and not last.get("tool_calls")
    return only_reasons or "tool_calls" in message or bool(last.get("tool_calls"))


def _message(item: Json) -> Json | None:
    """None for what only a hosted tool leaves behind, such as a web search."""
    match item.get("type", "message"):
        case "message":
            return {"role": item["role"], "content": text_of(item["content"])}
        case "reasoning":  # Some clients send back only the summary.
            parts = item.get("content") or item.get("summary", ())
            return {"role": "assistant", "content": "", "reasoning_content": "".join(part["text"] for part in parts)}
        case "function_call":
            return _call(item, item.get("arguments"))
        case "custom_tool_call":
            return _call(item, {CUSTOM_ARGUMENT: item.get("input", "")})
        case "function_call_output" | "custom_tool_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": text_of(item["output"])}
    return None


def _call(item: Json, arguments: object) -> Json:
    function = {"name": flat_name(item["name"], item.get("namespace")), "arguments": arguments}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
