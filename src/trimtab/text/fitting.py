"""Fitting a chat to what its template can take, so that the template neither refuses a message nor drops one."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from trimtab.text.formats.description import CallFormat
from trimtab.text.formats.known import PLAIN
from trimtab.text.messages import Message, MessageCall, developer_as_system
from trimtab.text.probes import TemplateAbilities

# Of a template that knows no tools, or of an upstream whose template is out of reach.
WITHOUT_TOOLS = TemplateAbilities(tools=False, calls=False, results=False)
_NINE_CHARACTERS = re.compile("[A-Za-z0-9]{9}")
_FILLER = " "  # For a turn that a template insists on. Some refuse an empty one.


def fit_messages(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    abilities: TemplateAbilities,
    form: CallFormat = PLAIN,
) -> list[Message]:
    """`form` is how the model writes calls, for where the template does not."""
    fitted = _with_call_ids(developer_as_system(messages), abilities)
    if not abilities.calls:
        fitted = [_with_calls_as_text(message, form) for message in fitted]
    else:
        if not abilities.parallel_calls:
            fitted = list(_one_call_at_a_time(fitted))
        if abilities.text_with_calls == "before":
            fitted = list(_with_text_before_calls(fitted))
    fitted = _with_systems_placed(fitted, abilities)
    fitted = _with_results_placed(fitted, abilities)
    if not abilities.any_role_order:
        fitted = _taking_turns(fitted)
    if tools and not abilities.tools:
        # In the first message, whatever its role: some templates have no system turn.
        fitted[0] = _with_content(fitted[0], _describe_tools(tools, form), fitted[0]["content"])
    return fitted


def spell_message(message: Message, abilities: TemplateAbilities) -> dict[str, Any]:
    """With the keys and types that the template reads."""
    spelt: dict[str, Any] = dict(message)
    if "reasoning_content" in spelt:
        spelt[abilities.reasoning_key] = spelt.pop("reasoning_content")
    if "tool_calls" in spelt and abilities.arguments_as_text:
        spelt["tool_calls"] = list(map(_with_arguments_as_text, spelt["tool_calls"]))
    if "tool_calls" in spelt and abilities.null_content:
        spelt["content"] = spelt["content"] or None
    return spelt


def completed_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """With the optional fields that some templates take for granted."""
    function = {"description": "", **tool["function"]}
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    if isinstance(parameters["properties"], Mapping):
        parameters["properties"] = {
            key: {"description": "", **(schema if isinstance(schema, Mapping) else {})}
            for key, schema in parameters["properties"].items()
        }
    return {**tool, "function": {**function, "parameters": parameters}}


def _with_content(message: Message, *paragraphs: str, separator: str = "\n\n") -> Message:
    return {**message, "content": separator.join(filter(None, paragraphs))}


def _with_arguments_as_text(call: MessageCall) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _with_call_ids(messages: Sequence[Message], abilities: TemplateAbilities) -> list[Message]:
    """Every call gets an id that the template takes, and every result the id and the name of its call.

    An id depends only on what comes before it, so that a longer chat still begins with the same prompt.
    """
    fitted = []
    unanswered: list[tuple[str | None, MessageCall]] = []  # Each call with the id that it came with.
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = [
                (call.get("id"), {**call, "id": _fitting_id(call, index, abilities)})
                for index, call in enumerate(message["tool_calls"], count)
            ]
            count += len(unanswered)
            message = {**message, "tool_calls": [call for _, call in unanswered]}
        elif message["role"] == "tool" and unanswered:
            _, call = unanswered.pop(_answered_by(message, unanswered))
            message = {**message, "tool_call_id": call["id"], "name": call["function"]["name"]}
        elif message["role"] == "tool":  # It answers no call.
            message = message.copy()
            message.pop("tool_call_id", None)
        fitted.append(message)
    return fitted


def _fitting_id(call: MessageCall, index: int, abilities: TemplateAbilities) -> str:
    if abilities.call_ids == "named":
        return f"functions.{call['function']['name']}:{index}"
    call_id: str = call.get("id") or f"call{index:05}"
    if abilities.call_ids == "nine characters" and not _NINE_CHARACTERS.fullmatch(call_id):
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]
    return call_id


def _answered_by(result: Message, calls: Sequence[tuple[str | None, MessageCall]]) -> int:
    """The call with the result's id; else the first to the tool that it names; else the first."""
    by_id = [index for index, (given, _) in enumerate(calls) if given and given == result.get("tool_call_id")]
    by_name = [index for index, (_, call) in enumerate(calls) if call["function"]["name"] == result.get("name")]
    return (by_id or by_name or [0])[0]


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    rest = message.copy()
    calls = rest.pop("tool_calls")
    return _with_content(rest, message["content"], form.write(calls), separator="\n")


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda later: later["role"] == "tool", messages[position:]))
        position += len(results)
        for call in calls:
            yield {**message, "tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if result := next((result for result in results if result.get("tool_call_id") == call["id"]), None):
                results.remove(result)
                yield result
        yield from results


def _with_text_before_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": message["role"], "content": message["content"]}
        yield _with_content(message) if "tool_calls" in message else message


def _with_systems_placed(messages: Sequence[Message], abilities: TemplateAbilities) -> list[Message]:
    """System messages at the start become one. Any that the template has no place for is the user's to say."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    fitted = leading
    if len(leading) > 1 and not abilities.several_systems:
        fitted = [_with_content(leading[0], *(message["content"] for message in leading))]
    has_place = abilities.system and (abilities.system_in_tool_loop or messages[-1]["role"] != "tool")
    if not has_place:
        fitted = [message | {"role": "user"} for message in fitted]
    displaced = bool(leading) and not has_place  # Whether the last message was a system message.
    for message in messages[len(leading) :]:
        is_displaced = message["role"] == "system" and not abilities.later_system
        if is_displaced:
            message = message | {"role": "user"}
        if (is_displaced or displaced) and message["role"] == fitted[-1]["role"] == "user":
            fitted[-1] = _with_content(fitted[-1], fitted[-1]["content"], message["content"])
        else:
            fitted.append(message)
        displaced = is_displaced
    return fitted


def _with_results_placed(messages: Sequence[Message], abilities: TemplateAbilities) -> list[Message]:
    """A result becomes the user's where the template shows none, or where it answers no call."""
    fitted: list[Message] = []
    for message in messages:
        if message["role"] != "tool" or (abilities.results and ("tool_call_id" in message or not abilities.calls)):
            fitted.append(message)
            continue
        text = f"Tool result: {message['content']}"
        if fitted and fitted[-1]["role"] == "user":
            fitted[-1] = _with_content(fitted[-1], fitted[-1]["content"], text, separator="\n")
        else:
            fitted.append({"role": "user", "content": text})
    return fitted


def _taking_turns(messages: Sequence[Message]) -> list[Message]:
    """The user speaks first, and then each in turn. Calls and their results do not count as turns."""
    fitted: list[Message] = []
    last_speaker = "assistant"
    for message in messages:
        role = message["role"]
        repeats_role = bool(fitted) and fitted[-1]["role"] == role
        if role in ("user", "assistant") and repeats_role and "tool_calls" not in fitted[-1]:
            previous = fitted.pop()
            message = _with_content(previous | message, previous["content"], message["content"])
            last_speaker = "user" if role == "assistant" else "assistant"
        if role in ("user", "assistant") and "tool_calls" not in message:
            if role == last_speaker:
                fitted.append({"role": "user" if role == "assistant" else "assistant", "content": _FILLER})
            last_speaker = role
        fitted.append(message)
    return fitted


def _describe_tools(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if form == PLAIN:
        example = '{"name": <its name>, "arguments": <a JSON object>}'
    else:
        example = form.write([{"id": "a1b2c3d4e", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}])
    return f"You can call these tools:\n{listed}\nTo call one, reply with only {example}."
