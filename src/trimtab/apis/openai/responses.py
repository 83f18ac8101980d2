"""Reading a request to OpenAI's Responses API, which is served without any state."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trimtab.apis.body import Body, shape
from trimtab.apis.dialect import Field, Unsupported
from trimtab.apis.openai.fields import FORMAT_SHAPE, OPENAI, RESPONSE_FORMAT
from trimtab.apis.openai.response_reply import ResponseReply
from trimtab.apis.route import Call, Json, ServedModel
from trimtab.apis.values import ONE_CHOICE
from trimtab.core.messages import Message, checked_messages
from trimtab.core.request import Chat
from trimtab.errors import RequestError, bad_field, brief
from trimtab.text.tools import Toolset

_LOGPROBS = "message.output_text.logprobs"
_STATELESS = Unsupported("responses are never stored; send the whole conversation as input")
_ITEM_SHAPE = shape(
    *("type", "id", "status", "role", "phase", "call_id", "name", "arguments", "parsed_arguments", "output"),
    *("summary", "encrypted_content"),
    content=shape("type", "text", "annotations", "logprobs", "parsed"),
)

RESPONSES = replace(
    OPENAI,
    fields={**OPENAI.fields, "text.format": RESPONSE_FORMAT, "top_logprobs": Field("logprobs")},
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


def respond(body: Body, served: ServedModel) -> Call:
    body.take("model", str)
    body.inner("stream_options")
    body.inner("text").peek("format", FORMAT_SHAPE)
    stream, effort = body.take("stream", bool, False), body.inner("reasoning").take("effort", str)
    messages = _messages(body.raw("input", _ITEM_SHAPE))
    if instructions := body.take("instructions", str):
        messages.insert(0, {"role": "system", "content": instructions})
    tools = [_chat_tool(tool) for tool in body.take("tools", list, [])]
    toolset = Toolset.checked(tools, body.raw("tool_choice", shape("type", "name")), body.raw("parallel_tool_calls"))
    included = body.take("include", list, [])
    if others := [name for name in included if name != _LOGPROBS]:
        body.warnings.append(f"there is nothing to include for {brief(others)}")
    reading = RESPONSES.read(body)
    if _LOGPROBS in included and reading.knobs.logprobs is None:
        reading = replace(reading, knobs=reading.knobs.replace(logprobs=0))
    chat = Chat(messages, toolset, {"reasoning_effort": effort} if effort else {})
    return Call(reading.requests([chat]), ResponseReply(served.name, body.fields), stream)


def _chat_tool(tool: object) -> object:
    if not isinstance(tool, dict) or tool.get("type") != "function" or "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


def _messages(items: object) -> list[Message]:
    """An assistant's reasoning, text and calls are items of their own here, and one message in a chat."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise bad_field("input", items, "must be a string, or a list of one or more items")
    try:
        singles = checked_messages([_message(item, f"input[{index}]") for index, item in enumerate(items)])
    except RequestError as error:
        message, param = (text.replace("messages[", "input[", 1) for text in (str(error), error.param or ""))
        raise RequestError(message, param=param) from None
    messages: list[Message] = []
    for single in singles:
        last = messages[-1] if messages else {}
        only_reasons = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
        if single["role"] == last.get("role") == "assistant" and (only_reasons or "tool_calls" in single):
            last["content"] += single["content"]
            if calls := single.get("tool_calls"):
                last.setdefault("tool_calls", []).extend(calls)
        else:
            messages.append(single)
    return messages


def _message(item: Any, where: str) -> Json:
    if not isinstance(item, dict):
        raise bad_field(where, item, "must be an object")
    match item.get("type") or "message":
        case "message":
            return {"role": item.get("role"), "content": item.get("content")}
        case "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        case "reasoning":
            parts = item.get("content") or []
            if not isinstance(parts, list) or not all(type(p) is dict and type(p.get("text")) is str for p in parts):
                raise bad_field(f"{where}.content", parts, "must be a list of text parts")
            return {"role": "assistant", "reasoning_content": "".join(part["text"] for part in parts)}
    rule = "is not supported; only message, function_call, function_call_output and reasoning are"
    raise bad_field(f"{where}.type", item["type"], rule)
