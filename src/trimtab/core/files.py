"""Writing to a file whole or not at all, so that a full disk or a kill leaves nothing half done."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def append_whole(descriptor: int, lines: bytes) -> None:
    """They go to the system at once. What a full disk cuts short is taken back."""
    written = 0
    try:
        while written < len(lines):
            written += os.write(descriptor, lines[written:])
    except OSError:
        if written:
            with suppress(OSError):  # As for a pipe. Whoever reads such a file must allow for a torn line.
                os.ftruncate(descriptor, max(os.fstat(descriptor).st_size - written, 0))
        raise


@contextmanager
def written_whole(target: Path, partial: Path) -> Iterator[BinaryIO]:
    """Yields `partial`, open for writing. It takes the place of `target` only once it is whole."""
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
