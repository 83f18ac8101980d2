"""From a file's text to plain data. Every function raises ValueError with the line, where it knows it."""

from __future__ import annotations

import json
import re
from pathlib import PurePath
from typing import Any

from trimtab.apis.settings.mistakes import invalid
from trimtab.apis.settings.modelfile import INSTRUCTIONS
from trimtab.apis.settings.scalars import whole_number
from trimtab.errors import brief
from trimtab.text.files import without_duplicates

JSON = "JSON"
YAML = "YAML"
TOML = "TOML"
MODELFILE = "Modelfile"
_SUFFIXES = {".json": JSON, ".yaml": YAML, ".yml": YAML, ".toml": TOML, ".modelfile": MODELFILE}
_FIRST_LINES = {
    JSON: r"\{|\[\s*[{\"\d]",
    MODELFILE: rf"(?i:{'|'.join(INSTRUCTIONS)})[ \t]++[^:=]",
    TOML: r"\[|[\w\"'.$-]++[ \t]*+=",
    YAML: r"---|%YAML|[\w\"'.$-]++[ \t]*+:",
}
_LONGEST = 1 << 20  # Characters of anything but JSON, whose parser alone is quick enough for a long prompt.
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_DOTTED_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){128}"""


def syntax_of(text: str, name: str) -> str:
    """By the file's suffix, or else by its first line that is not a comment."""
    path = PurePath(name.lower())
    syntax = _SUFFIXES.get(path.suffix or f".{path.name}")
    if syntax is None:
        start = re.sub(r"\A(?:\s|#.*)*+", "", text)
        syntax = next((each for each, first in _FIRST_LINES.items() if re.match(first, start)), None)
    if syntax is None:
        raise ValueError("is not JSON, YAML, TOML or a Modelfile" if start else "is empty")
    if syntax != JSON and len(text) > _LONGEST:
        raise ValueError(f"is over {_LONGEST >> 20} MB, the limit for {syntax}; JSON may be larger")
    return syntax


def parse(text: str, syntax: str) -> dict[str, Any]:
    try:
        data = {JSON: _json, YAML: _yaml, TOML: _toml}[syntax](text) if text.strip() else None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if data is None:
        raise ValueError("is empty")
    if not isinstance(data, dict):
        raise ValueError(f"must hold keys with their values, and holds {brief(data)}")
    return data


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=without_duplicates, parse_int=whole_number)
    except json.JSONDecodeError as error:
        raise invalid(JSON, error.msg, text, error.lineno, error.colno) from None


def _yaml(text: str) -> Any:
    from trimtab.apis.settings.strict_yaml import parse_yaml  # Each parser loads only for a file that needs it.

    return parse_yaml(text)


def _toml(text: str) -> Any:
    import tomllib

    if re.search(_LONG_DOTTED_KEY, text):
        raise RecursionError
    try:
        return tomllib.loads(text + "\n")  # With a last newline, most errors have a line.
    except tomllib.TOMLDecodeError as error:
        if not (place := re.fullmatch(r"(.*) \(at line (\d+), column (\d+)\)", str(error))):
            raise ValueError(f"is not valid TOML: {error!s:.200}") from None
        cause = "the key appears twice" if place[1] == "Cannot overwrite a value" else place[1]
        raise invalid(TOML, cause, text, int(place[2]), int(place[3])) from None
