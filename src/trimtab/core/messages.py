"""Checking chat messages, and bringing them to one shape."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from trimtab.errors import RequestError, bad_field
from trimtab.text.messages import FunctionCall, Message, MessageCall, Role

ROLES: tuple[Role, ...] = get_args(Role)
TEXT_PARTS = ("text", "input_text", "output_text")
_PASSED_ON: dict[str, Literal["name", "tool_call_id", "reasoning_content"]] = {
    "name": "name",
    "tool_call_id": "tool_call_id",
    "reasoning_content": "reasoning_content",
    "reasoning": "reasoning_content",
    "thinking": "reasoning_content",
}


def checked_messages(messages: object) -> list[Message]:
    """Each message gets a known role and a string as content; a tool call gets an object as arguments."""
    if not isinstance(messages, list | tuple) or not messages:
        raise bad_field("messages", messages, "must be a list of one or more messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: object, where: str) -> Message:
    if hasattr(message, "model_dump"):  # A reply from the openai client, sent back as it came.
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping):
        raise bad_field(where, message, "must be an object with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise bad_field(f"{where}.role", role, f"must be one of {', '.join(ROLES)}")
    for key in ("images", "audio", "function_call"):
        if message.get(key):
            raise RequestError(f"{where}.{key} is not supported", param=f"{where}.{key}")
    content = message.get("content")
    if content is None and role != "assistant":
        raise bad_field(f"{where}.content", content, "is required")
    checked: Message = {"role": role, "content": _whole_characters(_text(content, f"{where}.content"))}
    for key, own_key in _PASSED_ON.items():
        if (value := message.get(key)) is not None:
            if not isinstance(value, str):
                raise bad_field(f"{where}.{key}", value, "must be a string")
            checked[own_key] = checked.get(own_key) or _whole_characters(value)
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise bad_field(f"{where}.tool_calls", calls, "must be a list")
        checked["tool_calls"] = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return checked


def _text(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, Sequence):
        raise bad_field(where, content, "must be a string or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in TEXT_PARTS:
            raise bad_field(f"{where}[{index}].type", kind, "is not supported; only text is")
        if not isinstance(part.get("text"), str):
            raise bad_field(f"{where}[{index}].text", part.get("text"), "must be a string")
        texts.append(part["text"])
    return "\n".join(texts)


def _call(call: object, where: str) -> MessageCall:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise bad_field(where, call, "must hold a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, Mapping):
        try:
            arguments = json.dumps(dict(arguments), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, str):
        raise bad_field(f"{where}.function.arguments", function["arguments"], "must be a JSON object")
    checked: FunctionCall = {"name": _whole_characters(function["name"]), "arguments": _arguments(arguments)}
    if isinstance(call.get("id"), str):
        return {"id": _whole_characters(call["id"]), "type": "function", "function": checked}
    return {"type": "function", "function": checked}


def _arguments(text: str) -> dict[str, Any]:
    """A model wrote them, so they may be cut off, or no JSON at all. What there is of them is kept."""
    try:
        # By way of text again, since an escape may spell half a character.
        value = json.loads(_whole_characters(json.dumps(json.loads(text), ensure_ascii=False)))
    except (ValueError, RecursionError):
        from pydantic_core import from_json  # Here, so that commands start without it.

        try:
            value = from_json(_whole_characters(text), allow_partial="trailing-strings")
        except ValueError:
            value = None
    return value if isinstance(value, dict) else {"input": _whole_characters(text)}


def _whole_characters(text: str) -> str:
    """A client that cuts UTF-16 text may leave half an emoji, which becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
