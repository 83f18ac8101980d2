"""A hash of all of a file's bytes. It is cached, so that a model's file is read for it only once."""

from __future__ import annotations

import hashlib
import os
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path

import xxhash

from trimtab.folders import cache_folder

_WORTH_CACHING = 2**24  # Bytes.
_COARSEST_CLOCK = 2  # Seconds. Within a tick of a file system's clock, a second write can leave the same stamp.
_HASH_LENGTH = 32
_unsaved: dict[Path, str] = {}  # Entries that the cache could not take, as when it is read-only.


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Any write changes it. `cp -p` can put back the time of modification, but nothing can put back the ctime."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_of(path: Path) -> str:
    with FileIO(path) as file:
        return hash_of_open(file)


def hash_of_open(file: FileIO) -> str:
    status = os.fstat(file.fileno())
    entry = cache_folder() / "hashes" / xxhash.xxh3_128_hexdigest(repr(stamp_of(status)).encode())
    if entry in _unsaved:
        return _unsaved[entry]
    with suppress(OSError, ValueError):
        if len(known := entry.read_text()) == _HASH_LENGTH:  # Else its writing was cut short.
            return known
    settled = time.time() - status.st_ctime > _COARSEST_CLOCK
    file.seek(0)
    hashed = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    if settled and status.st_size >= _WORTH_CACHING:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(hashed)
        except OSError:
            _unsaved[entry] = hashed
    return hashed
