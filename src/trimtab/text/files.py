"""Users' text files as editors save them: UTF-8 or UTF-16, with or without a BOM, with any line ending."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from trimtab.errors import RequestError, brief

if TYPE_CHECKING:
    from pydantic import BaseModel

Shape = TypeVar("Shape", bound="BaseModel")
_MOST_MEGABYTES = 16  # Far past any template or request; it stops a model file given by mistake.


def read_text(path: str | Path) -> str:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None
    except RuntimeError:
        raise RequestError(f"{path}: there is no such home folder") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    data = stream.read((_MOST_MEGABYTES << 20) + 1)
    if len(data) > _MOST_MEGABYTES << 20:
        raise RequestError(f"{name}: is larger than {_MOST_MEGABYTES} MB")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise RequestError(f"{name}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None


class RepeatedKeyError(ValueError):
    def __init__(self, key: str, first: object, second: object) -> None:
        super().__init__(f"{key:.100}: appears twice, as {brief(first)} and {brief(second)}; keep one")
        self.key = key


def without_duplicates(pairs: list[tuple[str, Any]], *, unless_equal: bool = False) -> dict[str, Any]:
    """For `json.loads`, which would let the last of two keys win, and so lose the first without a word."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        earlier: dict[str, Any] = {}
        for key, value in pairs:
            if key in earlier and not (unless_equal and earlier[key] == value):
                raise RepeatedKeyError(key, earlier[key], value)
            earlier[key] = value
    return mapping


def read_description(path: str | Path, shape: type[Shape], **defaults: object) -> Shape:
    """A JSON or TOML file, checked against a pydantic model."""
    import tomllib  # Here, since every command imports this module.

    from pydantic import ValidationError

    text = read_text(path)
    try:
        is_toml = Path(path).suffix.lower() == ".toml"
        fields = tomllib.loads(text) if is_toml else json.loads(text, object_pairs_hook=without_duplicates)
        return shape.model_validate(defaults | fields if isinstance(fields, dict) else fields)
    except ValidationError as error:
        faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise RequestError(f"{path}: {'; '.join(faults)}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}: {error}") from None
