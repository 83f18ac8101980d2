"""Groups of flags that a command takes as one argument, such as a flag for every knob."""

from __future__ import annotations

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer

from trimtab.errors import bad_field
from trimtab.knobs import CONSTRAINTS, KNOBS, Knob, Knobs, rules
from trimtab.knobs.names import SPELLINGS, parse_key
from trimtab.text.files import read_text

Command = Callable[..., None]
REPEATED = (rules.TEXTS, rules.CHOICES)
_COMMA_SEPARATED = (rules.TOKEN_IDS, rules.SOME_TOKEN_IDS, rules.STEP_NAMES)


def option(*spellings: str, **settings: Any) -> Any:
    """Without the type and the variable's name, which would crowd a hundred flags' help."""
    return typer.Option(*spellings, **{"show_envvar": False, "metavar": "", **settings})


def flag(name: str, kind: Any, default: Any, *spellings: str, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, option(*spellings, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def flag_group(
    argument: str, flags: list[inspect.Parameter], build: Callable[[dict[str, Any]], object]
) -> Callable[[Command], Command]:
    """A decorator: Typer sees `flags` in place of `argument`, and the command gets what `build` makes of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def grouped(**given: Any) -> None:
            values = {each.name: given.pop(each.name) for each in flags}
            command(**given, **{argument: build(values)})

        signature = inspect.signature(command, eval_str=True)
        parameters = [*(each for each in signature.parameters.values() if each.name != argument), *flags]
        vars(grouped)["__signature__"] = signature.replace(parameters=parameters)
        grouped.__annotations__ = {each.name: each.annotation for each in parameters}
        return grouped

    return decorate


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _knob_flag(spelling: str, knob: Knob[Any, Any]) -> inspect.Parameter:
    names = [_dashed(spelling)]
    if spelling == "n":
        names.append("-n")
    kind: Any = str | None
    words = [knob.description]
    if knob.rule is rules.FLAG:
        names = [f"{_dashed(spelling)}/{_dashed(f'no_{spelling}')}"]
        kind = bool | None
    elif knob.rule in REPEATED:
        kind = list[str] | None
        words.append("Repeat the flag for more.")
    elif knob.rule in _COMMA_SEPARATED:
        words.append("Separate them with commas.")
    elif knob.name in CONSTRAINTS:
        words.append("@FILE reads it from a file.")
    if knob.aliases:
        words.append(f"Also {', '.join(map(_dashed, knob.aliases))}.")
    panel = f"Knobs: {knob.group.lower()}"
    hidden = spelling != knob.name
    return flag(spelling, kind, None, *names, help=" ".join(words), rich_help_panel=panel, hidden=hidden)


def knob_value(key: str, text: Any) -> Any:
    """What was typed, as the knob's type if it can be. If not, the knob's own check will say why."""
    parsed = parse_key(key)
    if parsed is None or not isinstance(text, str):
        return text
    rule = KNOBS[parsed.knob].rule
    if parsed.knob in CONSTRAINTS and rule not in REPEATED:
        return _constraint(text)
    if rule in REPEATED:
        return [text]
    if rule in _COMMA_SEPARATED and not text.startswith("["):
        return [_literal(item.strip()) for item in text.split(",") if item.strip()]
    return _literal(text)


def _constraint(text: str) -> str:
    """@FILE is read from the file. An editor ends that with a newline, which a regex would take for its own."""
    return read_text(text[1:]).rstrip("\n") if text.startswith("@") else text


def _literal(text: str) -> Any:
    for read in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def _knobs(flags: Mapping[str, Any]) -> Knobs:
    values = {key: knob_value(key, text) for key, text in flags.items() if key != "set" and text not in (None, [])}
    spelling = {key: _dashed(key) for key in values}
    for setting in flags["set"] or ():
        key, equals, text = setting.partition("=")
        if not equals:
            raise bad_field("--set", setting, "must be KEY=VALUE")
        key = key.replace("-", "_")
        value = knob_value(key, text)
        if key not in values:
            values[key] = value
        elif isinstance(value, list) and isinstance(values[key], list):
            values[key] = values[key] + value
        else:
            raise bad_field("--set", setting, f"sets {key} a second time")
    return Knobs.spelt(values, spelling)


_SET_HELP = "Any knob, as KEY=VALUE; a stage's knob is like answer_temperature=0. Repeat the flag for more."
_KNOB_FLAGS = [
    *(_knob_flag(spelling, KNOBS[name]) for spelling, (name, _) in SPELLINGS.items()),
    flag("set", list[str] | None, None, "--set", help=_SET_HELP, rich_help_panel="Knobs: stages"),
]
with_knob_flags = flag_group("knobs", _KNOB_FLAGS, _knobs)
