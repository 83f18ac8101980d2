"""Keeping a loaded model safe from writes to its files.

llama.cpp maps the weights, so a write changes them under it, and a truncation ends the process with SIGBUS. A read
lease holds off every writer for the length of a pass, and under it the file is checked to be what was loaded.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from trimtab.errors import WeightsChangedError
from trimtab.local.engines.contents import hash_of_open, stamp_of
from trimtab.local.engines.memory import total_memory

_log = logging.getLogger(__name__)

if sys.platform == "linux":
    import fcntl

    def _take_lease(file: FileIO) -> None:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # A writer sends it. It is ignored, where SIGIO would kill.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)

    def _end_lease(file: FileIO) -> None:
        with suppress(OSError):  # It was not granted, or a writer outwaited it.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

else:

    def _take_lease(file: FileIO) -> None:
        raise OSError("only Linux has leases")

    def _end_lease(file: FileIO) -> None:
        pass


class _WatchedFile:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        self.file = FileIO(path)
        weakref.finalize(self, self.file.close)
        status = os.fstat(self.file.fileno())
        self.size = status.st_size
        self._stamp = stamp_of(status)
        self._hash = hash_of_open(self.file)
        try:
            _take_lease(self.file)
        except OSError:  # Another user owns it, someone has it open for writing, or its file system has no leases.
            self.can_lease = False
        else:
            self.can_lease = True
            _end_lease(self.file)

    def lease(self) -> bool:
        """False if someone has the file open for writing."""
        try:
            if self.can_lease:
                _take_lease(self.file)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def is_unchanged(self) -> bool:
        """Renaming, deleting or touching a file changes its stamp too, so its bytes decide."""
        status = os.fstat(self.file.fileno())
        if stamp_of(status) != self._stamp:
            if status.st_size != self.size or hash_of_open(self.file) != self._hash:
                return False
            self._stamp = stamp_of(status)
        return True


class ModelFiles:
    """`mapped` says whether llama.cpp may map them. Those that cannot be leased are read into memory, if they fit."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [_WatchedFile(path) for path in paths]
        self._fault = ""
        self.mapped = all(watched.can_lease for watched in self._files)
        if not self.mapped and sum(watched.size for watched in self._files) > _memory_size() / 2:
            _log.warning("%s is too large to copy into memory, so writing to it may end this process.", paths[0])
            self.mapped = True

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises unless the block saw the bytes that the files had at first. A writer waits for the block to end."""
        try:
            for watched in self._files:
                self._require(watched, not self._fault and watched.lease() and watched.is_unchanged())
            yield
            for watched in self._files:  # A lease does not hold off another machine, nor anyone for long.
                self._require(watched, watched.is_unchanged())
        finally:
            for watched in self._files:
                _end_lease(watched.file)

    def _require(self, watched: _WatchedFile, is_intact: bool) -> None:
        if is_intact:
            return
        if not self._fault:
            self._fault = f"{watched.name} was overwritten while its model was in use; the model must be loaded again"
            _log.error("%s.", self._fault)
        raise WeightsChangedError(self._fault)


def _memory_size() -> float:
    if sys.platform == "win32":  # It lets nobody truncate a mapped file, so every file may be mapped.
        return 0
    return total_memory()
