"""Fitting a request's variables to a template: reasoning is switched under its names, and set to its levels."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from trimtab.errors import bad_field, brief
from trimtab.text.chat import ChatTemplate

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EFFORT = "reasoning_effort"
_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_NEXT_TO = {"minimal": "low", "xhigh": "high", "max": "high"}


def wants_reasoning(variables: Mapping[str, Any]) -> bool | None:
    """None if the caller has not said."""
    if isinstance(switch := variables.get("enable_thinking"), bool):
        return switch
    effort = variables.get(_EFFORT)
    return None if effort is None else bool(effort != "none")


def fit_variables(
    variables: Mapping[str, Any], template: ChatTemplate, ask: Callable[[Mapping[str, Any]], str], *, reasons: bool
) -> tuple[dict[str, Any], list[str]]:
    """The variables, and warnings. `ask` gives the text of a short chat with some variables, or nothing if it fails."""
    fitted = dict(variables)
    honoured = set()
    warnings = []
    wanted = wants_reasoning(variables)
    if wanted is not None:
        fitted = {name: wanted for name in _THINKING_SWITCHES if template.uses(name)} | fitted
        if reasons or not wanted or template.uses("thinking"):
            honoured.add("enable_thinking")
    effort = variables.get(_EFFORT)
    if effort == "none":
        honoured.add(_EFFORT)
        if not re.search("""["']none["']""", template.source):
            fitted[_EFFORT] = "low"
    if effort is not None and template.uses(_EFFORT):
        fitted[_EFFORT] = _nearest_effort(fitted[_EFFORT], lambda level: ask(fitted | {_EFFORT: level}))
        if effort not in ("none", fitted[_EFFORT]):
            warnings.append(f"the chat template has no {_EFFORT} {brief(effort)}, so {brief(fitted[_EFFORT])} is used")
    unused = [
        name for name in variables if name in ("messages", "tools") or not (name in honoured or template.uses(name))
    ]
    if unused:
        warnings.append(f"the chat template takes no variable {brief(unused)[1:-1]}")
    return fitted, warnings


def _nearest_effort(effort: Any, text_at: Callable[[Any], str]) -> Any:
    """Of two that are equally near, the higher."""

    def has(level: Any) -> bool:
        text = text_at(level)
        if not text or level not in tuple(_NEXT_TO):
            return bool(text)
        # Some templates take a level that they do not know for their default, which is further from an extreme one.
        return text != text_at("unknown") or text == text_at(_NEXT_TO[level])

    if has(effort):
        return effort
    levels = list(filter(has, _LEVELS))
    if not levels:
        return effort  # It is not the level that fails.
    if effort not in ("none", *_LEVELS):
        raise bad_field(_EFFORT, effort, f"must be one of this chat template's levels: {', '.join(levels)}")
    place = _LEVELS.index(effort) if effort in _LEVELS else 0
    return min(reversed(levels), key=lambda level: abs(_LEVELS.index(level) - place))
