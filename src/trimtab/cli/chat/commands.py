"""The chat's commands. They are Ollama's where it has them, so that its users' fingers are right."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trimtab.apis.settings.advice import advise
from trimtab.apis.settings.reading import settings_of
from trimtab.cli.chat.conversation import Conversation, read_picture
from trimtab.cli.flags import REPEATED, knob_value
from trimtab.cli.tables import columns
from trimtab.errors import RequestError, bad_field, brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.frozen import thaw
from trimtab.knobs.names import Key, join_key, likely_knob, nearest, parse_key

QUOTES = '"""'
_COMMAND = re.compile(r"(/[\w?]*)(?:\s+(.*))?", re.DOTALL)  # So a text may begin with a path, such as /etc/hosts.
_SETTING = re.compile(r"(?:parameter\s+)?([^\s=]*)(?:=|\s*)(.*)", re.DOTALL)
_LISTED_TEXT = re.compile(r'"(?:\\.|[^"\\])*"|\S+')
_OLLAMAS_KNOBS = ("num_predict", "repeat_last_n")
_IN_PLACE_OF = {
    "/load": "leave, and name the model after trimtab run",
    "/save": "keep knobs in a settings file, for --preset",
    "num_ctx": "start with --context",
    "format": 'write /set json_schema {"type": "object"}',
    "verbose": "the speed is always shown",
}


def obey(line: str, conversation: Conversation) -> None:
    """Carry out a command, or send a text. Raises EOFError to leave."""
    typed = _COMMAND.fullmatch(line.rstrip())
    if typed is None:
        conversation.say(_unquoted(line))
        return
    name = _SYNONYMS.get(typed[1].lower(), typed[1].lower())
    if name not in COMMANDS:
        likely = nearest(name, COMMANDS)
        advice = _IN_PLACE_OF.get(name) or (f"did you mean {likely}?" if likely else "/help lists them")
        raise RequestError(f"{name} is not a command; {advice}")
    COMMANDS[name].run(conversation, typed[2] or "")


def _set(conversation: Conversation, words: str) -> None:
    key, text = _key_and_text(words)
    if key in ("think", "nothink"):
        _set_thinking(conversation, key == "think")
    elif not text:
        _show(conversation, key)
    elif key == "system":
        _set_system(conversation, _unquoted(text))
    else:
        _set_knob(conversation, key, _unquoted(text))


def _set_knob(conversation: Conversation, key: str, text: str) -> None:
    name = _name_of(_parsed(key))
    others = conversation.knobs.replace(**{name: None})  # An off value, such as num_predict -1, reads as no knob.
    conversation.set_knobs(_read_knob(key, text).over(others))
    _tell_value(_parsed(key), conversation)
    _tell(*(f"note: {advice}" for advice in advise(conversation.effective_knobs, {name: name})))


def _set_thinking(conversation: Conversation, wanted: bool) -> None:
    if not (conversation.is_chat and conversation.model.planner.stages):
        raise RequestError("this needs a chat with a model that reasons")
    conversation.variables["enable_thinking"] = wanted
    _tell(f"Thinking is {'on' if wanted else 'off'}.")


def _set_system(conversation: Conversation, text: str | None) -> None:
    if not conversation.is_chat:
        raise RequestError("a system message needs a chat")
    conversation.system = text
    _tell("There is no system message." if text is None else "The system message is set.")


def _unset(conversation: Conversation, words: str) -> None:
    key, text = _key_and_text(words)
    if not key or text:
        raise RequestError("write /unset KNOB, or /unset system")
    if key == "system":
        _set_system(conversation, None)
        return
    conversation.set_knobs(conversation.knobs.replace(**{_name_of(_parsed(key)): None}))
    _tell_value(_parsed(key), conversation)


def _show(conversation: Conversation, words: str) -> None:
    key, _ = _key_and_text(words)
    if key == "system":
        _tell(conversation.system or "There is no system message.")
    elif key in ("", "info", "parameters"):
        _show_knobs(conversation)
    else:
        knob = KNOBS[_parsed(key).knob]
        _tell_value(_parsed(key), conversation)
        _tell(f"{knob.description} It must be {knob.rule.text}.")


def _show_knobs(conversation: Conversation) -> None:
    model = conversation.model
    knobs = conversation.effective_knobs
    chosen = conversation.knobs.to_dict()
    values = {"temperature": knobs.temperature} | knobs.to_dict()
    rows = [(key, _shown(value), "yours" if key in chosen else "default") for key, value in values.items()]
    _tell(f"{model.name}, with a context of {model.context} tokens, on {model.runtime}")
    _tell(*(f"  {line}" for line in columns(rows)))
    _tell(f"Steps: {', '.join((*knobs.steps, 'greedy' if knobs.temperature == 0 else 'draw'))}")


def _image(conversation: Conversation, words: str) -> None:
    if not words:
        raise RequestError("write /image FILE")
    name = words.strip("'\"").replace("\\ ", " ")  # A terminal quotes or escapes a file that is dropped on it.
    conversation.attach(read_picture(Path(os.path.expanduser(name))))  # noqa: PTH111 - Path's own can raise.
    _tell("The picture goes with your next message.")


def _again(conversation: Conversation, words: str) -> None:
    if words not in ("", "new"):
        raise RequestError("write /again for the same seed, or /again new")
    conversation.again(same_seed=not words)


def _clear(conversation: Conversation, words: str) -> None:
    conversation.clear()
    _tell("The conversation is forgotten. The knobs and the system message stay.")


def _help(conversation: Conversation, words: str) -> None:
    _tell(*columns([row for command in COMMANDS.values() for row in command.usage.items()]))
    _tell(f"\nPut several lines between {QUOTES} and {QUOTES}. Tab completes, and Ctrl-C stops a reply.")


def _bye(conversation: Conversation, words: str) -> None:
    raise EOFError


class _SlashCommand(NamedTuple):
    run: Callable[[Conversation, str], None]
    usage: dict[str, str]
    words: tuple[str, ...] = ()  # What may follow it.


COMMANDS = {
    "/set": _SlashCommand(
        _set,
        {
            "/set KNOB VALUE": "Turn a knob, as in /set temperature 0.",
            "/set system TEXT": "Set the system message.",
            "/set think, /set nothink": "Let a model that reasons do so, or not.",
        },
        (*KNOBS, "system", "think", "nothink"),
    ),
    "/unset": _SlashCommand(_unset, {"/unset KNOB": "Go back to the model's own value."}, (*KNOBS, "system")),
    "/show": _SlashCommand(
        _show,
        {"/show": "Show the knobs in force.", "/show KNOB": "Show a knob's value and meaning."},
        (*KNOBS, "system"),
    ),
    "/again": _SlashCommand(
        _again,
        {
            "/again": "Make the last reply again on the same seed, with the knobs as they are.",
            "/again new": "The same, on a new seed.",
        },
        ("new",),
    ),
    "/image": _SlashCommand(_image, {"/image FILE": "Show a picture with the next message."}),
    "/clear": _SlashCommand(_clear, {"/clear": "Forget the conversation."}),
    "/help": _SlashCommand(_help, {"/help": "Show this."}),
    "/bye": _SlashCommand(_bye, {"/bye": "Leave, as Ctrl-D does."}),
}
_SYNONYMS = {"/?": "/help", "/exit": "/bye", "/quit": "/bye", "/retry": "/again"}


def _key_and_text(words: str) -> tuple[str, str]:
    setting = _SETTING.fullmatch(words)
    assert setting is not None
    key = setting[1].strip("-").replace("-", "_")
    if key in _IN_PLACE_OF:
        raise RequestError(f"{key} is not a knob; {_IN_PLACE_OF[key]}")
    return key, setting[2]


def _parsed(key: str) -> Key:
    likely = likely_knob(key)
    parsed = parse_key(likely if likely and key in _OLLAMAS_KNOBS else key)
    if parsed is None:
        raise RequestError(f"{brief(key)} is not a knob; {f'did you mean {likely}?' if likely else 'Tab lists them'}")
    return parsed


def _name_of(key: Key) -> str:
    return join_key(key.stage, key.knob)


def _read_knob(key: str, text: str) -> Knobs:
    knob = KNOBS[_parsed(key).knob]
    if key in _OLLAMAS_KNOBS:  # Their off values are Ollama's too.
        return settings_of({key: knob_value(knob.name, text)}, "modelfile", "/set").knobs
    return Knobs(**{key: _texts(key, text) if knob.rule in REPEATED else knob_value(key, text)})


def _texts(key: str, text: str) -> list[str]:
    """Spaces part them. One in double quotes is read as JSON, so that it may hold a space or a newline."""
    try:
        return [json.loads(each) if each.startswith('"') else each for each in _LISTED_TEXT.findall(text)]
    except ValueError:
        raise bad_field(key, text, r'must be texts such as: END "two words" "\n"') from None


def _tell_value(key: Key, conversation: Conversation) -> None:
    knobs = conversation.effective_knobs
    value = getattr(knobs.for_stage(key.stage) if key.stage else knobs, key.knob)
    _tell(f"{_name_of(key)} is {_shown(thaw(value))}.")


def _unquoted(text: str) -> str:
    inner = text.strip()
    is_quoted = len(inner) >= 2 * len(QUOTES) and inner.startswith(QUOTES) and inner.endswith(QUOTES)
    return inner[len(QUOTES) : -len(QUOTES)].strip("\n") if is_quoted else text


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _tell(*lines: str) -> None:
    """Only the model's text goes to stdout."""
    for line in lines:
        print(line, file=sys.stderr)
