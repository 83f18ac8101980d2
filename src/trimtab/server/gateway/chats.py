"""A chat in the form that an upstream takes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trimtab.apis.upstream import UNSEEN_TEMPLATE, UpstreamModel
from trimtab.core.request import Chat
from trimtab.text.conversation import joined
from trimtab.text.fitting import fit_messages
from trimtab.text.formats.parameters import rerooted
from trimtab.text.messages import Message, MessageCall
from trimtab.text.tools import Toolset, arguments_schema

_JSON_IS_WANTED: Message = {"role": "system", "content": "Reply in JSON."}
_KEPT_CHARACTERS = 31  # With the hash, they make 40.


def fit_chat(chat: Chat, remote: UpstreamModel, *, wants_any_json: bool) -> Chat:
    if remote.fits_chats:
        return chat
    messages = chat.messages
    if wants_any_json and remote.needs_json_named and not any("json" in each["content"].lower() for each in messages):
        messages = [_JSON_IS_WANTED, *messages]
    if remote.abilities is not UNSEEN_TEMPLATE or not _is_plain(messages):
        fitted = fit_messages(_with_nothing_after_calls(messages), (), remote.abilities)
        messages = [_taken_message(message, remote) for message in fitted]
    tools = chat.tools and _with_taken_names(chat.tools, remote)
    return replace(chat, messages=messages, tools=tools)


def taken(name: str, pattern: str) -> str:
    """A name or an id that fits. Two that differ still do."""
    if re.fullmatch(pattern, name):
        return name
    readable = re.sub("[^A-Za-z0-9_-]", "_", name)[-_KEPT_CHARACTERS:]
    return f"{readable}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"


def _is_plain(messages: Sequence[Message]) -> bool:
    """Most chats are only the user's and the assistant's texts, after one system message at most."""
    turns = messages[messages[0]["role"] == "system" :]
    roles = {message["role"] for message in turns}
    return roles - {"assistant"} == {"user"} and all(len(message) == 2 for message in messages)


def _with_nothing_after_calls(messages: Sequence[Message]) -> list[Message]:
    """Results must come next, so what the assistant says in between joins its calls."""
    fitted: list[Message] = []
    for message in messages[:-1]:
        if fitted and "tool_calls" in fitted[-1] and message["role"] == "assistant":
            calls = [*fitted[-1]["tool_calls"], *message.get("tool_calls", ())]
            message = joined(fitted.pop(), message) | {"tool_calls": calls}
        fitted.append(message)
    return [*fitted, messages[-1]]


def _with_taken_names(toolset: Toolset, remote: UpstreamModel) -> Toolset:
    tools = tuple(
        {**tool, "function": {**tool["function"], "name": taken(tool["function"]["name"], remote.tool_name)}}
        for tool in toolset.tools
    )
    return replace(toolset, tools=tools, only=toolset.only and taken(toolset.only, remote.tool_name))


def _taken_message(message: Message, remote: UpstreamModel) -> Message:
    message = message.copy()
    if not remote.takes_result_names:
        message.pop("name", None)  # A speaker's is in the content by now.
    if not remote.takes_reasoning:
        message.pop("reasoning_content", None)
    if "tool_call_id" in message:
        message["tool_call_id"] = taken(message["tool_call_id"], remote.call_id)
    if "tool_calls" in message:
        message["tool_calls"] = [_taken_call(call, remote) for call in message["tool_calls"]]
    return message


def _taken_call(call: MessageCall, remote: UpstreamModel) -> MessageCall:
    function = call["function"].copy()
    function["name"] = taken(function["name"], remote.tool_name)
    return {**call, "id": taken(call["id"], remote.call_id), "function": function}


def call_schema(toolset: Toolset) -> dict[str, Any]:
    """One call in the plain form, for an upstream that cannot force a call. Every upstream takes a schema."""
    calls = []
    definitions = {}
    for index, (name, function) in enumerate(toolset.functions.items()):
        place = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = rerooted(arguments_schema(name, function), place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"anyOf": calls, "$defs": definitions}
