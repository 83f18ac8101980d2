"""A chat's messages, in the one shape that every API's are brought to. It is the shape that chat templates read."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class MessageCall(TypedDict):
    id: NotRequired[str]
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    role: Role
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageCall]]  # Never empty.
    tool_call_id: NotRequired[str]  # Of the call that a tool's message answers,
    name: NotRequired[str]  # and of that tool, or else of the speaker.


def developer_as_system(messages: Sequence[Message]) -> list[Message]:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def with_arguments_as_text(call: MessageCall) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
