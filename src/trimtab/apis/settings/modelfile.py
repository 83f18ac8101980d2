"""Ollama's Modelfile: one instruction to a line, unless its text is in quotes."""

from __future__ import annotations

import re
from typing import Any

from trimtab.apis.settings.scalars import unquoted
from trimtab.errors import brief

_OF_THE_PROMPT = ("SYSTEM", "TEMPLATE", "MESSAGE", "ADAPTER", "RENDERER", "PARSER")  # They do change the text.
INSTRUCTIONS = ("FROM", "PARAMETER", *_OF_THE_PROMPT, "LICENSE", "REQUIRES", "DRAFT")
_GAP = re.compile(r"(?:\s|#.*)*+")
_WORD = re.compile(r"(\S+)[ \t]*")
# A quote closes only at the end of a line, and there are no escapes.
_VALUE = re.compile(r'"""(?s:(.*?))"""[ \t]*+$|(?!""")"(?s:(.*?))"[ \t]*+$|([^"\s].*)', re.MULTILINE)


def parse_modelfile(text: str) -> tuple[dict[str, Any], list[str]]:
    """The parameters, and the instructions that no knob can stand for. Raises ValueError with the line."""
    parameters: dict[str, Any] = {}
    unused: dict[str, None] = {}
    at = 0
    while (gap := _GAP.match(text, at)) and (word := _WORD.match(text, gap.end())):
        instruction = word[1].upper()
        name = word[1]
        at = word.end()
        try:
            if instruction not in INSTRUCTIONS:
                raise ValueError(f"is not an instruction; they are {', '.join(INSTRUCTIONS)}")
            if instruction in ("PARAMETER", "MESSAGE") and (second := _WORD.match(text, at)):
                name = second[1]
                at = second.end()
            if not (value := _VALUE.match(text, at)):
                raise ValueError("its quote is never closed" if text.startswith('"', at) else "has no value")
            at = value.end()
            if instruction == "PARAMETER":
                _add(parameters, name, value[3].rstrip() if value[3] else value[1] or value[2] or "")
            elif instruction in _OF_THE_PROMPT:
                unused[instruction] = None
        except ValueError as error:
            line = text.count("\n", 0, word.start()) + 1
            raise ValueError(f"line {line}: {brief(name)[1:-1]}: {error}") from None
    return parameters, list(unused)


def _add(parameters: dict[str, Any], name: str, text: str) -> None:
    if name == "stop":
        parameters.setdefault(name, []).append(text)
    elif name in parameters:
        raise ValueError("appears twice; keep one")
    else:
        parameters[name] = unquoted(text)
