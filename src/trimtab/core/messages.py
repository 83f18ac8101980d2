"""Checking chat messages, and bringing them to the one shape that templates expect."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.errors import RequestError, bad_field

Message = dict[str, Any]
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
TEXT_PARTS = ("text", "input_text", "output_text")
_PASSED_ON = ("name", "tool_call_id", "reasoning_content")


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
    checked: Message = {"role": ROLES[role], "content": _text(content, f"{where}.content")}
    for key in _PASSED_ON:
        if (value := message.get(key)) is not None:
            if not isinstance(value, str):
                raise bad_field(f"{where}.{key}", value, "must be a string")
            checked[key] = value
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


def _call(call: object, where: str) -> Message:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise bad_field(where, call, "must hold a function with a name")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise bad_field(f"{where}.function.arguments", function["arguments"], "must be a JSON object")
    identity = {"id": call["id"]} if isinstance(call.get("id"), str) else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
