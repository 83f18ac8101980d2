"""Writing a command's files, so that a failure names the file and leaves the old one whole."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trimtab.core.files import written_whole
from trimtab.errors import RequestError, TrimtabError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = RequestError if isinstance(error, PermissionError) else TrimtabError
        raise kind(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    new = hidden_beside(path, "new")
    with writing(path), written_whole(path.resolve(), new) as file:
        if path.exists():
            shutil.copymode(path, new)
        yield file


def hidden_beside(path: Path, suffix: str) -> Path:
    real = path.resolve()
    return real.with_name(f".{real.name}.{suffix}")
