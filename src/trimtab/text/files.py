"""Users' text files as editors save them: UTF-8 or UTF-16, with or without a BOM, with any line ending."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import BinaryIO

from trimtab.errors import RequestError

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
