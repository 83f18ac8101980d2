"""Checking chat messages, and bringing them to one shape."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias, get_args

from trimtab.core.content import AUDIO, BY_ADDRESS, IMAGE, Content, Unseen, note_for
from trimtab.core.pictures import Picture
from trimtab.core.request import Chat
from trimtab.errors import bad_field
from trimtab.text.files import without_duplicates
from trimtab.text.messages import FunctionCall, Message, MessageCall, Role
from trimtab.text.tools import TEXT_ARGUMENT

ROLES: tuple[Role, ...] = get_args(Role)
_LABELS: dict[str, Literal["name", "tool_call_id"]] = {
    "name": "name",
    "tool_name": "name",
    "tool_call_id": "tool_call_id",
}
ThinkingType: TypeAlias = Literal["thinking", "reasoning", "redacted_thinking"]
_THINKING_PARTS = get_args(ThinkingType)
_MOST_PLACES = 3  # That a warning names.


def checked_messages(
    messages: object, warnings: list[str] | None = None, pictures: list[Picture] | None = None
) -> list[Message]:
    """Each message gets a known role and a string as content; a tool call gets an object as arguments.

    `pictures` gathers those that the messages hold. Without that list, the model is text only.
    What the model cannot see is refused in the user's last turn. Anywhere else it would end the conversation for good,
    so it becomes a note and adds to `warnings`, if there is such a list to say so in.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise bad_field("messages", messages, "must be a list of one or more messages")
    checked = []
    unseen: list[Unseen] = []
    in_last_turn: list[Unseen] = []
    for index, given in enumerate(messages):
        content = Content()
        checked.append(message := _message(given, content, f"messages[{index}]"))
        left = _take_pictures(message, content.unseen, pictures)
        unseen += left
        if message["role"] in ("user", "tool"):
            in_last_turn = left if message["role"] == "user" else []
    if refused := (unseen if warnings is None else in_last_turn):
        what, where, value, _ = refused[0]
        subject = "the model is text only, and" if pictures is None else "the model"
        raise bad_field(where, value, f"{subject} cannot be shown {what}")
    if warnings is not None:
        warnings += _warnings_of(unseen, "the model is text only" if pictures is None else "the model cannot see it")
    return checked


def as_text_only(chat: Chat, warnings: list[str]) -> Chat:
    """For a model that has turned out not to see."""
    messages = []
    for message in chat.messages:
        pictures = [picture for picture in chat.pictures if picture.mark in message["content"]]
        unseen = [Unseen(IMAGE, picture.where, "a picture", picture) for picture in pictures]
        messages.append({**message, "content": Content([message["content"]], unseen)})
    return replace(chat, messages=checked_messages(messages, warnings), pictures=())


def with_instruction(messages: list[Message], instruction: str | None) -> list[Message]:
    """It ends the system prompt."""
    if not instruction:
        return messages
    first, *rest = messages
    [own] = checked_messages([{"role": "system", "content": instruction}])
    if first["role"] not in ("system", "developer"):
        return [own, *messages]
    return [{**first, "content": f"{first['content']}\n\n{own['content']}"}, *rest]


def _take_pictures(message: Message, media: Sequence[Unseen], pictures: list[Picture] | None) -> list[Unseen]:
    """Adds to `pictures` those that can be shown, and puts a note in the message for any other. Returns the rest."""
    left = []
    for each in media:
        if each.picture is None:
            left.append(each)
        elif pictures is not None and each.picture.has_data:
            pictures.append(each.picture)
        else:
            message["content"] = message["content"].replace(each.picture.mark, note_for(IMAGE))
            left.append(each if pictures is None else each._replace(what=BY_ADDRESS))
    return left


def _warnings_of(unseen: Sequence[Unseen], cause: str) -> list[str]:
    warnings = []
    for what in dict.fromkeys(each.what for each in unseen):
        places = [each.where.removesuffix(".type") for each in unseen if each.what == what]
        named = ", ".join(places[:_MOST_PLACES])
        more = f" and {len(places) - _MOST_PLACES} more" if len(places) > _MOST_PLACES else ""
        warnings.append(f"{cause}, so a note stands for {what} at {named}{more}")
    return warnings


def _message(message: object, content: Content, where: str) -> Message:
    """`content` is empty, and gathers all that the message says."""
    if hasattr(message, "model_dump"):  # A reply from the openai client, sent back as it came.
        message = message.model_dump(exclude_none=True)
    if not isinstance(message, Mapping):
        raise bad_field(where, message, "must be an object with a role and content")
    role = "tool" if message.get("role") == "function" else message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise bad_field(f"{where}.role", role, f"must be one of {', '.join(ROLES)}")
    if message.get("content") is None and role not in ("assistant", "tool"):
        raise bad_field(f"{where}.content", None, "is required")

    reasoning = _reasoning(message, where)
    if reasoning and role != "assistant":  # A template shows only the assistant's.
        content.texts.append(reasoning)
    _gather(message, content, where)
    checked: Message = {"role": role, "content": _whole_characters(content.text)}
    if reasoning is not None and role == "assistant":
        checked["reasoning_content"] = _whole_characters(reasoning)
    for key, own_key in _LABELS.items():
        if label := _optional_string(message, key, where):
            checked.setdefault(own_key, _whole_characters(label))
    if calls := _calls(message, where):
        if role != "assistant":
            raise bad_field(f"{where}.role", role, 'must be "assistant", since the message calls a tool')
        checked["tool_calls"] = calls
    return checked


def _gather(message: Mapping[str, Any], content: Content, where: str) -> None:
    if not isinstance(images := message.get("images") or (), list | tuple):
        raise bad_field(f"{where}.images", images, "must be a list")
    for index, image in enumerate(images):  # As in Ollama, they come before the text.
        place = f"{where}.images[{index}]"
        if isinstance(image, Mapping) and "type" in image:  # OpenRouter's are parts.
            content.add_part(image, place)
        else:
            content.add_picture(Picture(image, place), f"{where}.images", images)
    given = message.get("content")
    if isinstance(given, list | tuple):
        for index, part in enumerate(given):
            if not _is_thinking(part):
                content.add_part(part, f"{where}.content[{index}]")
    else:
        content.add(given, f"{where}.content")
    if (refusal := _optional_string(message, "refusal", where)) not in content.texts:
        content.add(refusal, f"{where}.refusal")
    if audio := message.get("audio"):
        if isinstance(audio, Mapping) and audio.get("transcript"):
            content.add(audio["transcript"], f"{where}.audio.transcript")
        else:
            content.add_unseen(AUDIO, f"{where}.audio", audio)


def _optional_string(holder: Mapping[str, Any], key: str, where: str) -> str | None:
    if not isinstance(value := holder.get(key), str | None):
        raise bad_field(f"{where}.{key}", value, "must be a string")
    return value


def _is_thinking(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _THINKING_PARTS


def _reasoning(message: Mapping[str, Any], where: str) -> str | None:
    """Under every name that clients have for it. The lists are OpenRouter's and LiteLLM's."""
    spellings = [_optional_string(message, key, where) for key in ("reasoning_content", "reasoning", "thinking")]
    for key in ("content", "reasoning_details", "thinking_blocks"):
        parts = message.get(key)
        thoughts = [
            Content().add(part.get(name), f"{where}.{key}[{index}].{name}").text
            for index, part in enumerate(parts if isinstance(parts, list | tuple) else ())
            if (_is_thinking(part) if key == "content" else isinstance(part, Mapping))
            for name in ("thinking", "text", "summary")
        ]
        spellings.append("".join(thoughts) or None)
    given = [text for text in spellings if text is not None]
    return without_repeats(given) if given else None


def without_repeats(texts: Iterable[str]) -> str:
    """Joined, but for any that only says again what those before it say."""
    joined = ""
    for text in texts:
        if _squeezed(text) not in _squeezed(joined):
            joined = f"{joined}\n\n{text}" if joined else text
    return joined


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _calls(message: Mapping[str, Any], where: str) -> list[MessageCall]:
    given = message.get("tool_calls") or ()
    if not isinstance(given, list | tuple):
        raise bad_field(f"{where}.tool_calls", given, "must be a list")
    calls = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(given)]
    if message.get("function_call"):  # As OpenAI had it before there were tools.
        function = _function(message["function_call"], f"{where}.function_call")
        if function not in [call["function"] for call in calls]:
            calls.append({"type": "function", "function": function})
    return calls


def _call(call: object, where: str) -> MessageCall:
    if not isinstance(call, Mapping) or not (call.get("function") or call.get("custom")):
        raise bad_field(where, call, "must hold a function with a name")
    if isinstance(custom := call.get("custom"), Mapping):
        arguments = {TEXT_ARGUMENT: custom.get("input", "")}
        function = _function({"name": custom.get("name"), "arguments": arguments}, f"{where}.custom")
    else:
        function = _function(call.get("function"), f"{where}.function")
    if isinstance(call.get("id"), str):
        return {"id": _whole_characters(call["id"]), "type": "function", "function": function}
    return {"type": "function", "function": function}


def _function(function: object, where: str) -> FunctionCall:
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise bad_field(where, function, "must be an object with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, Mapping):
        try:
            arguments = json.dumps(dict(arguments), ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, str):
        raise bad_field(f"{where}.arguments", function["arguments"], "must be a JSON object")
    return {"name": _whole_characters(function["name"]), "arguments": _arguments(_whole_characters(arguments))}


def _arguments(text: str) -> dict[str, Any]:
    """A model wrote them, so they may be cut off, or no JSON at all. If no object holds all of them, they stay text."""
    try:
        value = json.loads(text, object_pairs_hook=without_duplicates)
        # By way of text again, since an escape may spell half a character.
        value = json.loads(_whole_characters(json.dumps(value, ensure_ascii=False)))
    except (ValueError, RecursionError):
        value = _completed(text)
    return value if isinstance(value, dict) else {TEXT_ARGUMENT: text}


def _completed(text: str) -> object:
    """The value that JSON which was cut off begins, or None if that would leave some of it out."""
    from pydantic_core import from_json  # Here, so that commands start without it.

    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None
    return value if _squeezed(json.dumps(value, ensure_ascii=False)).startswith(_squeezed(text).rstrip(",")) else None


def _whole_characters(text: str) -> str:
    """A client that cuts UTF-16 text may leave half an emoji, which becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
