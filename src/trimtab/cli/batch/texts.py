"""A batch's input file as numbered texts: its lines, or the items of the JSON array that it holds."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from trimtab.errors import RequestError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\n)")  # Unlike a prompt that begins with "[INST]".
_CHUNK = 2**12
_DECODER = json.JSONDecoder(parse_int=str)


class Text(NamedTuple):
    number: int  # Of its first line, as an editor shows it.
    text: str
    is_json: bool  # Whether it must be.


def texts_in(path: Path) -> Iterator[Text]:
    """Blank lines are skipped."""
    is_json = path.suffix.lower() in _JSON_SUFFIXES
    with _opened(path) as file:
        start = file.read(_CHUNK).lstrip()
        file.seek(0)
        if start.startswith("[") if is_json else _ARRAY_OF_OBJECTS.match(start):
            yield from _Array(path, file).items()
            return
        for number, line in enumerate(file, 1):
            text = line.removeprefix("\ufeff").removesuffix("\n")  # Files that were joined keep their BOMs.
            if text.strip():
                yield Text(number, text, is_json)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as data:
            encoding = json.detect_encoding(data.read(4))
        # A byte that is not UTF-8 spoils its own line, and no other.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        with path.open(encoding=encoding, errors="replace") as lines:
            number = next((number for number, line in enumerate(lines, 1) if "\ufffd" in line), 1)
        raise RequestError(f"{path}: line {number}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None


class _Array:
    """Holds only the item that is being read, since an array may be one line of any length."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self._path = path
        self._file = file
        self._rest = ""
        self._number = 1  # The line on which `_rest` begins.

    def items(self) -> Iterator[Text]:
        self._take("[")
        while not self._take("]"):
            yield self._item()
            if not self._take(",") and not self._rest.startswith("]"):
                raise self._error("a comma or the closing ] must come here")
        self._skip_space()
        if self._rest:
            raise self._error("more follows its end; give one array, or one JSON object to a line")

    def _item(self) -> Text:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._rest)
            except RecursionError:
                raise self._error("an item is nested too deeply") from None
            except json.JSONDecodeError as error:
                if not self._read_more():
                    self._drop(error.pos)
                    raise self._error(error.msg) from None
            else:
                item = Text(self._number, self._rest[:end], is_json=True)
                self._drop(end)
                return item

    def _take(self, sign: str) -> bool:
        self._skip_space()
        found = self._rest.startswith(sign)
        if found:
            self._drop(1)
        return found

    def _skip_space(self) -> None:
        self._drop(len(self._rest) - len(self._rest.lstrip()))
        while not self._rest and self._read_more():
            self._drop(len(self._rest) - len(self._rest.lstrip()))

    def _drop(self, count: int) -> None:
        self._number += self._rest.count("\n", 0, count)
        self._rest = self._rest[count:]

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long item is not parsed over and over."""
        more = self._file.read(max(_CHUNK, len(self._rest)))
        self._rest += more
        return bool(more)

    def _error(self, cause: str) -> RequestError:
        return RequestError(f"{self._path}: line {self._number}: the JSON array is not valid: {cause}")
