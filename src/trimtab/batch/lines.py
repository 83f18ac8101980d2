"""A batch's input, a line at a time: OpenAI's batch requests, bare bodies, or prompts."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimtab.errors import RequestError, bad_field, brief
from trimtab.settings.syntax import JSON, parse

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
_PATHS = (CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS)
_PATH_BY_FIELD = {"messages": CHAT, "prompt": COMPLETIONS, "input": RESPONSES}
_REQUEST_KEYS = ("custom_id", "method", "url", "body", "expected")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


@dataclass(frozen=True)
class Line:
    """`index` counts from 0 and skips blank lines; `number` is what an editor shows. A bad line has a `fault`."""

    index: int
    number: int
    custom_id: str | int
    path: str = CHAT
    body: dict[str, Any] = field(default_factory=dict)
    expected: tuple[str, ...] = ()  # The answers that count as right.
    fault: str | None = None


@dataclass(frozen=True)
class InputFile:
    """Each iteration reads the file again. `raw` and `system` say how a plain prompt is sent."""

    path: Path
    raw: bool = False
    system: str | None = None

    def count(self) -> int:
        """Raises if the file as a whole cannot be a batch."""
        if self.path.suffix.lower() in _TABLE_SUFFIXES:
            raise RequestError(f"{self.path}: a table is not read; give one prompt or one JSON object to a line")
        if self.path.exists() and not self.path.is_file():
            raise RequestError(f"{self.path}: must be a regular file, since it is read more than once")
        texts = (text.strip() for _, text in self._texts())
        first = next(texts, None)
        if first is None:
            raise RequestError(f"{self.path}: is empty")
        if first in ("{", "[") or (self._holds_json and first.startswith("[")):
            raise RequestError(f"{self.path}: must have one JSON object to a line, as `jq -c` or `jq -c '.[]'` writes")
        return 1 + sum(1 for _ in texts)

    def __iter__(self) -> Iterator[Line]:
        for index, (number, text) in enumerate(self._texts()):
            yield self._line(index, number, text)

    @property
    def _holds_json(self) -> bool:
        return self.path.suffix.lower() in _JSON_SUFFIXES

    def _texts(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))
            # A byte that cannot be decoded spoils its own line, and no other.
            with self.path.open(encoding=encoding, errors="surrogateescape") as lines:
                for number, text in enumerate(lines, 1):
                    text = text.removeprefix("\ufeff").removesuffix("\n")  # Files that were joined keep their BOMs.
                    if text.strip():
                        yield number, text
        except OSError as error:
            raise RequestError(f"{self.path}: {error.strerror}") from None
        except UnicodeError:
            raise RequestError(f"{self.path}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None

    def _line(self, index: int, number: int, text: str) -> Line:
        custom_id: str | int = f"request-{index + 1}"
        try:
            fields = self._fields(text)
            custom_id = _custom_id(fields.pop("custom_id", None), custom_id)
            expected = _answers(fields.pop("expected", None))
            return Line(index, number, custom_id, *_request(fields), expected)
        except ValueError as error:
            return Line(index, number, custom_id, fault=str(error))

    def _fields(self, text: str) -> dict[str, Any]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("is not UTF-8; save the file as UTF-8") from None
        if text.lstrip().startswith("{"):
            try:
                return parse(text, JSON)
            except ValueError as error:
                raise ValueError(str(error).removeprefix("line 1: ")) from None
        prompt = _json_string(text) if self._holds_json else text
        if self.raw:
            return {"prompt": prompt}
        if not self._holds_json:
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


def _custom_id(given: object, default: str | int) -> str | int:
    if given is None:
        return default
    if not isinstance(given, str | int):
        raise bad_field("custom_id", given, "must be a string")
    return given


def _answers(expected: object) -> tuple[str, ...]:
    if expected is None:
        return ()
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
    body = fields["body"]
    if not isinstance(body, dict):
        raise bad_field("body", body, "must be an object")
    if fields.get("method") not in (None, "POST"):
        raise bad_field("method", fields["method"], 'must be "POST"')
    path = fields.get("url") or _path_for(body)
    if path not in _PATHS:
        raise bad_field("url", path, f"must be one of {', '.join(_PATHS)}")
    return path, body


def _path_for(body: dict[str, Any]) -> str:
    for key, path in _PATH_BY_FIELD.items():
        if key in body:
            return path
    raise ValueError(f"has none of the keys body, {', '.join(_PATH_BY_FIELD)}")
