"""What a line of a batch's input asks for: it is one of OpenAI's batch requests, a bare body, or a prompt."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.apis.settings.syntax import JSON, parse
from trimtab.cli.batch.texts import Text, texts_in
from trimtab.errors import RequestError, bad_field, brief

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
_PATHS = (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS)
_PATH_BY_FIELD = {"messages": CHAT, "prompt": COMPLETIONS, "input": RESPONSES}
_REQUEST_KEYS = ("custom_id", "method", "url", "body", "expected")
_EXACT_FLOATS = 2**53  # From here on, an integer that was saved as a float may have lost its last digits.


@dataclass
class Line:
    """`index` counts from 0 and skips blank lines; `number` is what an editor shows. A bad line has a `fault`."""

    index: int
    number: int
    custom_id: str | int
    path: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    expected: tuple[str, ...] = ()  # The answers that count as right.
    fault: str | None = None
    written: dict[str, Any] = field(default_factory=dict)  # All its fields, just as they stand in the file.

    @property
    def prompt(self) -> Any:
        return next(filter(None, map(self.body.get, _PATH_BY_FIELD)), None)

    @property
    def has_several_prompts(self) -> bool:
        prompts = self.body.get("prompt")
        return isinstance(prompts, list) and len(prompts) > 1 and not isinstance(prompts[0], int)


@dataclass(frozen=True)
class InputFile:
    """Each iteration reads the file again. `raw` and `system` say how a plain prompt is sent."""

    path: Path
    raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise RequestError("--system needs a chat, and --raw makes none")

    def __iter__(self) -> Iterator[Line]:
        for index, text in enumerate(texts_in(self.path)):
            yield self._line(index, text)

    def _line(self, index: int, text: Text) -> Line:
        line = Line(index, text.number, f"request-{index + 1}")
        try:
            line.written = self._fields(text)
            fields = _cleaned(line.written)
            line.custom_id = _custom_id(fields.pop("custom_id", line.custom_id))
            line.expected = _answers(fields.pop("expected", []))
            line.path, line.body = _request(fields)
            if "body" not in fields:
                _check_one_prompt(fields)
        except ValueError as error:
            line.fault = str(error)
        return line

    def _fields(self, given: Text) -> dict[str, Any]:
        text = given.text
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("is not UTF-8; save the file as UTF-8") from None
        if "\0" in text:
            raise ValueError("holds a zero byte, as binary data or UTF-16 does; save the file as UTF-8")
        if text.lstrip().startswith("{"):
            try:
                return parse(text, JSON)
            except ValueError as error:
                raise ValueError(str(error).removeprefix("line 1: ")) from None
        prompt = _json_string(text) if given.is_json else text
        if self.raw:
            return {"prompt": prompt}
        if not given.is_json:
            prompt = prompt.rstrip()  # A space at the end of a line cannot be seen, yet would change the reply.
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return {"messages": [*system, {"role": "user", "content": prompt}]}


def _json_string(text: str) -> str:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, str):
        raise ValueError(f"{brief(text)} is not a JSON object or string; plain prompts go in a .txt file")
    return value


def _cleaned(fields: dict[str, Any]) -> dict[str, Any]:
    """Undoes what a table does to its rows: an empty cell becomes null or NaN, and its column's integers floats."""
    cleaned = {key: _whole(key, value) for key, value in fields.items() if not _is_empty(value)}
    if isinstance(messages := cleaned.get("messages"), list):
        cleaned["messages"] = list(map(_cleaned_message, messages))
    return cleaned


def _cleaned_message(message: object) -> object:
    """Some servers want a null content in a message that only calls tools."""
    if not isinstance(message, dict):
        return message
    cleaned = {key: value for key, value in message.items() if not _is_empty(value)}
    return cleaned if "content" in cleaned or "content" not in message else cleaned | {"content": None}


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _whole(key: str, value: object) -> object:
    if not isinstance(value, float) or not value.is_integer():
        return value
    if abs(value) >= _EXACT_FLOATS and key == "seed":
        raise bad_field(key, value, "is too large to be exact as a float; write it as an integer")
    return int(value) if abs(value) < _EXACT_FLOATS else value


def _custom_id(given: object) -> str | int:
    if not isinstance(given, str | int):
        raise bad_field("custom_id", given, "must be a string")
    return given


def _answers(expected: object) -> tuple[str, ...]:
    answers = expected if isinstance(expected, list) else [expected]
    if not all(isinstance(answer, str | int | float) and str(answer).strip() for answer in answers):
        raise bad_field("expected", expected, "must be a text or a number, or a list of those")
    return tuple(map(str, answers))


def _request(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The route and the body."""
    if "body" not in fields:
        return _path_for(fields), fields
    if unknown := [key for key in fields if key not in _REQUEST_KEYS]:
        raise ValueError(f"{brief(unknown[0])} is not one of {', '.join(_REQUEST_KEYS)}; a knob goes inside body")
    if not isinstance(fields["body"], dict):
        raise bad_field("body", fields["body"], "must be an object")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise bad_field("method", fields["method"], 'must be "POST"')
    body = _cleaned(fields["body"])
    url = fields.get("url") or _path_for(body)
    path = "/v1/" + str(url).strip("/").removeprefix("v1/")  # Azure's have no /v1.
    if path not in _PATHS:
        raise bad_field("url", url, f"must be one of {', '.join(_PATHS)}")
    return path, body


def _path_for(body: dict[str, Any]) -> str:
    for key, path in _PATH_BY_FIELD.items():
        if key in body:
            return path
    raise ValueError(f"has none of the keys body, {', '.join(_PATH_BY_FIELD)}")


def _check_one_prompt(body: dict[str, Any]) -> None:
    """A route would ignore the other's text."""
    keys = [key for key in _PATH_BY_FIELD if body.get(key)]
    if len(keys) > 1:
        raise ValueError(f"has both {keys[0]} and {keys[1]}; keep the one that is to be sent")
