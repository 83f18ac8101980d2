"""Putting a chat in order, in the ways that need no knowledge of its template.

Each function takes messages without the developer's role. What it makes of a finished turn does not depend on later
ones, so that a longer chat begins with the same prompt.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from trimtab.text.messages import Message, MessageCall

NO_RESULT = "(no result)"


def with_content(message: Message, *paragraphs: str, separator: str = "\n\n") -> Message:
    return {**message, "content": separator.join(filter(None, paragraphs))}


def split_thought(message: Message, markers: Sequence[str]) -> tuple[str, str]:
    """The reasoning that an assistant's content begins with, and the rest. `markers` open and close it, or are none."""
    content = message["content"]
    if not markers or message["role"] != "assistant":
        return "", content
    opening, closing = (marker.strip() for marker in markers)
    thought, closed, answer = content.partition(closing)
    opened_by_prompt = closed and opening not in thought
    return (thought + closed, answer) if opened_by_prompt or thought.lstrip().startswith(opening) else ("", content)


def with_name_in_content(message: Message, reasoning_markers: Sequence[str] = ()) -> Message:
    if not message.get("name"):
        return message
    thought, answer = split_thought(message, reasoning_markers)
    nameless = message.copy()
    nameless["content"] = f"{thought}{nameless.pop('name')}: {answer}"
    return nameless


def joined(first: Message, second: Message, separator: str = "\n\n") -> Message:
    """Two messages of one role as one. The first has no calls."""
    if "name" in second and first.get("name") != second["name"]:
        first, second = map(with_name_in_content, (first, second))
    return with_content(first | second, first["content"], second["content"], separator=separator)


def with_systems_joined(messages: Sequence[Message]) -> list[Message]:
    """The system messages at the start become one."""
    leading = leading_systems(messages)
    if len({message.get("name") for message in leading}) > 1:
        leading = list(map(with_name_in_content, leading))
    texts = [message["content"] for message in leading]
    return [*(with_content(first, *texts) for first in leading[:1]), *messages[len(leading) :]]


def with_late_systems_as_user(messages: Sequence[Message]) -> list[Message]:
    """A system message after the start becomes part of the user's turn."""
    leading = leading_systems(messages)
    return leading + with_systems_as_user(messages[len(leading) :])


def with_systems_as_user(messages: Sequence[Message]) -> list[Message]:
    fitted: list[Message] = []
    follows_system = False
    for message in messages:
        is_system = message["role"] == "system"
        if is_system:
            message = message | {"role": "user"}
        if (is_system or follows_system) and fitted and message["role"] == fitted[-1]["role"] == "user":
            message = joined(fitted.pop(), message)
        fitted.append(message)
        follows_system = is_system
    return fitted


def leading_systems(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def with_results_as_user(messages: Sequence[Message], is_moved: Callable[[Message], bool]) -> list[Message]:
    fitted: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and is_moved(message):
            named = message if "tool_call_id" in message else with_name_in_content(message)
            message = {"role": "user", "content": f"Tool result: {named['content']}"}
            if fitted and fitted[-1]["role"] == "user":
                message = joined(fitted.pop(), message, separator="\n")
        fitted.append(message)
    return fitted


def with_every_call_answered(messages: Sequence[Message]) -> list[Message]:
    """Of messages whose results are tied. Calls that end the chat are left as they are."""
    answered = {message.get("tool_call_id") for message in messages if message["role"] == "tool"}
    blanks = [
        [_result_of(call) for call in message.get("tool_calls", ()) if call["id"] not in answered]
        for message in messages[:-1]
    ]
    fitted: list[Message] = []
    pending: list[Message] = []
    for message, its_blanks in zip(messages, [*blanks, []], strict=True):
        if not (message["role"] == "tool" and "tool_call_id" in message):
            fitted += pending
            pending = its_blanks
        fitted.append(message)
    return fitted + pending


@dataclass(eq=False)
class _TiedCall:
    given_id: str | None
    call: MessageCall  # With an id that no other has.
    answered: bool = False


def with_results_tied(messages: Sequence[Message]) -> list[Message]:
    """Each call gets an id of its own. Its result gets that id and the tool's name, and follows in the calls' order.

    Most templates show no ids, so the order is all that ties the two, and a call that is skipped gets a blank result.
    A result that comes after the assistant has spoken again, or comes twice, stays where it is, and quotes its call
    unless that is the turn's only one. Neither that nor one that answers no call has a `tool_call_id`.
    """
    fitted: list[Message] = []
    calls: dict[str, _TiedCall] = {}
    for spoken, others in _turns(messages):
        earlier = list(calls.values())
        spoken = [_with_unique_ids(_without_call_id(message), calls) for message in spoken]
        current = list(calls.values())[len(earlier) :]
        results = {place: message for place, message in enumerate(others) if message["role"] == "tool"}
        in_time: dict[str, Message] = {}
        rest = dict(enumerate(others))
        for place, call in _matches(results, current, earlier):
            if call in current and call.call["id"] not in in_time:
                in_time[call.call["id"]] = _result_of(call.call, rest.pop(place)["content"])
            elif current != [call]:
                rest[place] = _quoting(call.call, rest[place]["content"])
        fitted += _interleaved(spoken, in_time)
        fitted += map(_without_call_id, rest.values())
    return fitted


def _turns(messages: Sequence[Message]) -> Iterator[tuple[list[Message], list[Message]]]:
    """Each run of the assistant's messages, with all that comes before the next."""
    spoken: list[Message] = []
    others: list[Message] = []
    for message in messages:
        speaks = message["role"] == "assistant" or "tool_calls" in message
        if speaks and others:
            yield spoken, others
            spoken = []
            others = []
        (spoken if speaks else others).append(message)
    yield spoken, others


def _with_unique_ids(message: Message, calls: dict[str, _TiedCall]) -> Message:
    """Adds its calls to `calls`."""
    if "tool_calls" not in message:
        return message
    own = []
    for call in message["tool_calls"]:
        call_id = call.get("id")
        number = len(calls)
        while not call_id or call_id in calls:
            call_id = f"call{number:05}"
            number += 1
        calls[call_id] = _TiedCall(call.get("id"), {**call, "id": call_id})
        own.append(calls[call_id].call)
    return {**message, "tool_calls": own}


def _matches(
    results: dict[int, Message], current: list[_TiedCall], earlier: list[_TiedCall]
) -> Iterator[tuple[int, _TiedCall]]:
    """The call that each result answers, if any. The surest signs go first, so that no guess takes another's call."""
    left = dict(results)
    waiting = [*current, *(call for call in earlier if not call.answered)]
    has_foreign_ids = len(results) == len(current) and not any(
        _has_id(result, call) for result in results.values() for call in (*current, *earlier)
    )

    def may_answer(result: Message, call: _TiedCall) -> bool:
        other_id = result.get("tool_call_id") and call.given_id and not has_foreign_ids
        return not other_id and result.get("name", "") in ("", call.call["function"]["name"])

    def has_name(result: Message, call: _TiedCall) -> bool:
        return bool(result.get("name")) and may_answer(result, call)

    for fits, again in ((_has_id, False), (_has_id, True), (has_name, False), (may_answer, False)):
        for place, result in list(left.items()):
            candidates = reversed(earlier + current) if again else (call for call in waiting if not call.answered)
            if call := next((call for call in candidates if fits(result, call)), None):
                call.answered = True
                del left[place]
                yield place, call


def _has_id(result: Message, call: _TiedCall) -> bool:
    return bool(call.given_id) and result.get("tool_call_id") == call.given_id


def _interleaved(spoken: list[Message], results: dict[str, Message]) -> Iterator[Message]:
    """Each message's results come before the next calls. It empties `results`."""
    pending: list[Message] = []
    for message in spoken:
        if "tool_calls" in message:
            yield from pending
            pending = [results.pop(call["id"], _result_of(call)) for call in message["tool_calls"] if results]
        yield message
    yield from pending


def _result_of(call: MessageCall, content: str = NO_RESULT) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call["id"], "name": call["function"]["name"]}


def _quoting(call: MessageCall, content: str) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"role": "tool", "content": f"{call['function']['name']}({arguments}) returned: {content}"}


def _without_call_id(message: Message) -> Message:
    message = message.copy()
    message.pop("tool_call_id", None)
    return message
