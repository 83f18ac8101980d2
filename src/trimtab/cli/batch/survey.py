"""What is known of a batch's input as a whole, before anything is sent."""

from __future__ import annotations

import json
import re
from array import array
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trimtab.cli.batch.lines import InputFile
from trimtab.cli.batch.texts import texts_in
from trimtab.errors import RequestError, brief

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_NOT_A_TABLE = "a table is not read; give one prompt or one JSON object to a line"
_HEADER = re.compile(r'"?\w*"?([,;\t]"?\w+"?)+')
_COLUMNS = {"custom_id", "id", "prompt", "messages", "input", "question", "text", "expected"}


class Survey(NamedTuple):
    line_count: int
    first_model: str | None  # The first that a line names, or that answers the first line.
    other_model: str | None  # Words for the first line that names another.
    ambiguity: str | None  # Words for what keeps the lines from being told apart.
    expects_answers: bool


def survey(lines: InputFile, default_model: str | None) -> Survey:
    """Raises if the file cannot be a batch. `default_model` answers if the first line names none."""
    _check_kind(lines.path)
    count = 0
    has_faults = expects_answers = False
    hashes = array("q")  # Eight bytes for each custom_id.
    first_model = other_model = None
    for line in lines:
        count += 1
        if line.fault:
            has_faults = True
            continue
        expects_answers |= bool(line.expected)
        named = line.body.get("model")
        named = named if isinstance(named, str) else None
        first_model = first_model or named or default_model
        if named and named != first_model and not other_model:
            other_model = f"line {line.number} names the model {brief(named)}, after lines for {brief(first_model)}"
        hashes.append(hash(str(line.custom_id)))
    if not count:
        raise RequestError(f"{lines.path}: is empty")
    ambiguity = (has_faults and _object_over_lines(lines.path)) or _repeated_id(lines, hashes)
    return Survey(count, first_model, other_model, ambiguity, expects_answers)


def _check_kind(path: Path) -> None:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise RequestError(f"{path}: {_NOT_A_TABLE}")
    if path.exists() and not path.is_file():
        raise RequestError(f"{path}: must be a regular file, since it is read more than once")
    first = next(texts_in(path), None)
    if first and _HEADER.fullmatch(first.text.strip()) and _COLUMNS & {*re.findall(r"\w+", first.text.lower())}:
        raise RequestError(f"{path}: line {first.number} is a table's header, and {_NOT_A_TABLE}")


def _repeated_id(lines: InputFile, hashes: array[int]) -> str | None:
    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    for suspect in ordered[1:][ordered[1:] == ordered[:-1]]:
        numbers: dict[str, int] = {}
        for line in lines:
            name = str(line.custom_id)
            if hash(name) == suspect and not line.fault:
                if name in numbers:
                    return f"line {line.number}: the custom_id {brief(name)} is that of line {numbers[name]} too"
                numbers[name] = line.number
    return None


def _object_over_lines(path: Path) -> str | None:
    """Its inner lines might pass for prompts. A line that was merely cut short is not continued by the next."""
    for first, second in pairwise(texts_in(path)):
        is_open = first.text.lstrip().startswith("{") and _end_of_json(first.text) == "open"
        if is_open and not second.text.startswith("{") and _end_of_json(f"{first.text}\n{second.text}") != "broken":
            return f"line {first.number}: an object goes on over several lines; give one to a line, as `jq -c` writes"
    return None


def _end_of_json(text: str) -> str:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return "open" if error.pos >= len(text.rstrip()) else "broken"
    except (ValueError, RecursionError):
        return "broken"
    return "closed"
