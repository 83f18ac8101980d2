"""From a file's text to plain data. Every function raises ValueError with the line, where it knows it."""

from __future__ import annotations

import json
import re
from pathlib import PurePath
from typing import Any

from trimtab.apis.settings.modelfile import INSTRUCTIONS
from trimtab.apis.settings.scalars import DECIMAL_COMMA, whole_number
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
_HERE = "\0"  # In the patterns, the place where the parser gave up.
# The mistakes that people make when they type or paste.
_CAUSES = {
    r"\d\0,\d|\d,\0\d": DECIMAL_COMMA,
    r"\0```": "remove the Markdown fence",
    r"\0(//|/\*)": "// and /* do not start a comment here",
    r",\s*\0[]}]|\0,\s*[]}]": "remove the comma before the closing bracket",
    r"\0[“”‘’]": "write straight quotes",
    r"[:=]\0?\xa0": "a no-break space follows a key; write a plain space",
}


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
        raise _invalid(JSON, error.msg, text, error.lineno, error.colno) from None


def _yaml(text: str) -> Any:
    import yaml  # Each parser loads only for a file that needs it.

    from trimtab.apis.settings.strict_yaml import StrictYaml

    try:
        return StrictYaml(text).document()
    except yaml.MarkedYAMLError as error:
        said = " ".join(filter(None, (error.problem, error.context)))
        mark = error.problem_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        raise _invalid(YAML, said, text, line, column) from None
    except (yaml.YAMLError, UnicodeError):
        raise ValueError("is not valid YAML: it holds a control character") from None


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
        raise _invalid(TOML, cause, text, int(place[2]), int(place[3])) from None


def _invalid(syntax: str, said: str, text: str, line: int, column: int) -> ValueError:
    """`said` is the parser's own account. The text around the place is quoted, which shows its key."""
    padded = text + "\n" * line  # YAML also ends lines at other characters, so it may count more of them.
    *above, whole, below = padded.split("\n", line)
    at = column - 1
    before = "\n".join([*above[-2:], whole[:at]])[-200:]
    after = f"{whole[at:]}\n{below[:40]}"[:40]
    marked = before + _HERE + after
    cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, marked)), said[:200])
    around = whole[max(at - 40, 0) : at + 15].strip()
    near = f" near {around!r}" if around else ""
    return ValueError(f"line {line}: is not valid {syntax}{near}: {cause}")
