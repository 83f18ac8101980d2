"""Tool calls in Qwen3-Coder's form: `<function=NAME><parameter=KEY>value</parameter></function>`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

START, END = "<function=", "</function>"
_PARAMETER = re.compile(r"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The template prints values as Python does.


def read_tagged(source: str, functions: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    """From `START` to `END`, as the JSON form would have it; or None if it is malformed."""
    name, _, body = source.removeprefix(START).removesuffix(END).partition(">")
    properties = functions.get(name, {}).get("parameters", {}).get("properties")
    arguments, position = {}, 0
    while found := _PARAMETER.match(body, position):
        arguments[found[1]] = _value(found[2], properties.get(found[1]) if isinstance(properties, Mapping) else None)
        position = found.end()
    return None if body[position:].strip() else {"name": name, "arguments": arguments}


def _value(text: str, schema: object) -> object:
    """Strings are written bare, so only the schema can tell "1" from 1."""
    kinds = _types_in(schema)
    try:
        value = json.loads(_PYTHON_WORDS.get(text, text))
    except (ValueError, RecursionError):
        return text
    return text if "string" in kinds and not (value is None and "null" in kinds) else value


def _types_in(schema: object) -> list[object]:
    if not isinstance(schema, Mapping):
        return []
    kind, options = schema.get("type"), schema.get("anyOf")
    nested = (
        [option.get("type") for option in options if isinstance(option, Mapping)] if isinstance(options, list) else []
    )
    return [*(kind if isinstance(kind, list) else [kind]), *nested]
