"""Fitting a chat to what its template can take, so that the template neither refuses a message nor drops one."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab.text import conversation
from trimtab.text.conversation import joined, with_content, with_name_in_content
from trimtab.text.formats.description import CallFormat
from trimtab.text.formats.known import PLAIN
from trimtab.text.messages import Message, MessageCall, Role, developer_as_system, with_arguments_as_text
from trimtab.text.probes import TemplateAbilities

# Of a template that knows no tools, or of an upstream whose template is out of reach.
WITHOUT_TOOLS = TemplateAbilities(tools=False, calls=False, results=False)
_NINE_CHARACTERS = re.compile("[A-Za-z0-9]{9}")
_FILLER = " "  # For a turn that a template insists on. Some refuse an empty one.
# What to do without where a template fails a chat, the least missed first.
_RETREATS: tuple[dict[str, Any], ...] = (
    {"needs_user": True},
    {"several_systems": False, "later_system": False, "shows_names": frozenset()},
    {"needs_results": True},
    {"any_role_order": False},
    {"system": False},
    {"parallel_calls": False, "text_with_calls": "before"},
    {"tools": False},
    {"results": False},
    {"calls": False, "results": False},
    {"turns": False},
)


def ever_plainer(abilities: TemplateAbilities) -> Iterator[TemplateAbilities]:
    """These abilities, and then each retreat from them: alone, and along with all those before it."""
    tried = [abilities]
    plainest = abilities
    yield abilities
    for retreat in _RETREATS:
        plainest = replace(plainest, **retreat)
        for plainer in (replace(abilities, **retreat), plainest):
            if plainer not in tried:
                tried.append(plainer)
                yield plainer


def fit_messages(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    abilities: TemplateAbilities,
    form: CallFormat = PLAIN,
) -> list[Message]:
    """`form` is how the model writes calls, for where the template does not."""
    return fit_tied(conversation.with_results_tied(developer_as_system(messages)), tools, abilities, form)


def fit_tied(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    abilities: TemplateAbilities,
    form: CallFormat,
    reasoning_markers: Sequence[str] = (),
) -> list[Message]:
    """As `fit_messages`, for messages whose results are tied to their calls."""
    if not abilities.turns:
        abilities = replace(abilities, calls=False, results=False, shows_names=frozenset())
    fitted = [
        message
        if message["role"] in abilities.shows_names or "tool_call_id" in message
        else with_name_in_content(message, reasoning_markers)
        for message in messages
    ]
    if abilities.needs_results:
        fitted = conversation.with_every_call_answered(fitted)
    if abilities.results and not abilities.empty_results:  # The next result would be taken for this one.
        fitted = [
            with_content(each, each["content"] or "(empty)") if each["role"] == "tool" else each for each in fitted
        ]
    fitted = _with_fitting_ids(fitted, abilities)
    if not abilities.calls:
        fitted = [_with_calls_as_text(message, form) for message in fitted]
    elif not abilities.parallel_calls:
        fitted = list(_one_call_at_a_time(fitted))
    fitted = _with_systems_placed(fitted, abilities)
    fitted = conversation.with_results_as_user(
        fitted, lambda result: not abilities.results or (abilities.calls and "tool_call_id" not in result)
    )
    if abilities.text_with_calls == "before":
        fitted = list(_with_text_before_calls(fitted))
    if not abilities.turns:
        fitted = _as_a_transcript(fitted)
    if abilities.needs_user:
        fitted = _with_user_first(fitted)
    if not abilities.any_role_order:
        fitted = _taking_turns(fitted, joins_calls=abilities.text_with_calls != "before")
    if tools and not abilities.tools:
        # In the first message, whatever its role: some templates have no system turn.
        fitted[0] = with_content(fitted[0], _describe_tools(tools, form), fitted[0]["content"])
    return fitted


def spell_messages(messages: Sequence[Message], abilities: TemplateAbilities) -> list[dict[str, Any]]:
    """With the keys and types that the template reads."""
    return [_spelt(message, abilities) for message in messages]


def _spelt(message: Message, abilities: TemplateAbilities) -> dict[str, Any]:
    spelt: dict[str, Any] = dict(message)
    if "reasoning_content" in spelt or (abilities.needs_reasoning and message["role"] == "assistant"):
        spelt[abilities.reasoning_key] = spelt.pop("reasoning_content", "")
    if "tool_calls" in spelt and abilities.arguments_as_text:
        spelt["tool_calls"] = list(map(with_arguments_as_text, spelt["tool_calls"]))
    if "tool_calls" in spelt and abilities.null_content and not message["content"]:
        spelt["content"] = None
    elif message["role"] in abilities.needs_parts:
        spelt["content"] = [{"type": "text", "text": message["content"]}]
    return spelt


def _with_fitting_ids(messages: Sequence[Message], abilities: TemplateAbilities) -> list[Message]:
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    ids = {call["id"]: _fitting_id(call, index, abilities) for index, call in enumerate(calls)}
    fitted = []
    for message in messages:
        if "tool_calls" in message:
            message = {**message, "tool_calls": [{**call, "id": ids[call["id"]]} for call in message["tool_calls"]]}
        elif "tool_call_id" in message:
            message = {**message, "tool_call_id": ids[message["tool_call_id"]]}
        fitted.append(message)
    return fitted


def _fitting_id(call: MessageCall, index: int, abilities: TemplateAbilities) -> str:
    if abilities.call_ids == "named":
        return f"functions.{call['function']['name']}:{index}"
    if abilities.call_ids == "nine characters" and not _NINE_CHARACTERS.fullmatch(call["id"]):
        return hashlib.sha256(call["id"].encode()).hexdigest()[:9]
    return call["id"]


def _with_calls_as_text(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    rest = message.copy()
    calls = rest.pop("tool_calls")
    return with_content(rest, message["content"], form.write(calls), separator="\n")


def _one_call_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    results = {message["tool_call_id"]: message for message in messages if "tool_call_id" in message}
    moved = set()
    for message in messages:
        calls = message.get("tool_calls", [])
        if len(calls) < 2 and message.get("tool_call_id") not in moved:
            yield message
            continue
        for call in calls:
            yield {**message, "tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if call["id"] in results and call is not calls[-1]:  # The last one's is in its place.
                moved.add(call["id"])
                yield results[call["id"]]


def _with_text_before_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            yield {"role": message["role"], "content": message["content"]}
        yield with_content(message) if "tool_calls" in message else message


def _with_systems_placed(messages: Sequence[Message], abilities: TemplateAbilities) -> list[Message]:
    """System messages at the start become one. Any that the template has no place for is the user's to say."""
    fitted = list(messages) if abilities.several_systems else conversation.with_systems_joined(messages)
    if not abilities.system or (messages[-1]["role"] == "tool" and not abilities.system_in_tool_loop):
        return conversation.with_systems_as_user(fitted)
    return fitted if abilities.later_system else conversation.with_late_systems_as_user(fitted)


def _with_user_first(messages: Sequence[Message]) -> list[Message]:
    systems = conversation.leading_systems(messages)
    rest = messages[len(systems) :]
    return list(messages) if rest and rest[0]["role"] == "user" else [*systems, _filler("user"), *rest]


def _taking_turns(messages: Sequence[Message], *, joins_calls: bool) -> list[Message]:
    """The user speaks first, and then each in turn. Calls and their results do not count as turns."""
    fitted: list[Message] = []
    last_speaker = "assistant"
    for message in messages:
        role = message["role"]
        repeats_role = bool(fitted) and fitted[-1]["role"] == role and "tool_calls" not in fitted[-1]
        if role in ("user", "assistant") and repeats_role and (joins_calls or "tool_calls" not in message):
            message = joined(fitted.pop(), message)
            last_speaker = "user" if role == "assistant" else "assistant"
        if role in ("user", "assistant") and "tool_calls" not in message:
            if role == last_speaker:
                fitted.append(_filler("user" if role == "assistant" else "assistant"))
            last_speaker = role
        fitted.append(message)
    return fitted


def _filler(role: Role) -> Message:
    return {"role": role, "content": _FILLER}


def _as_a_transcript(messages: Sequence[Message]) -> list[Message]:
    """One message of the user's holds the chat. An assistant's that ends it stays, since it may be continued."""
    end = len(messages) - (messages[-1]["role"] == "assistant")
    lines = [f"{message['role'].title()}: {message['content']}" for message in messages[:end]]
    return [{"role": "user", "content": "\n\n".join(lines) or _FILLER}, *messages[end:]]


def _describe_tools(tools: Sequence[Mapping[str, Any]], form: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    if form == PLAIN:
        example = '{"name": <its name>, "arguments": <a JSON object>}'
    else:
        example = form.write([{"id": "a1b2c3d4e", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}])
    return f"You can call these tools:\n{listed}\nTo call one, reply with only {example}."
