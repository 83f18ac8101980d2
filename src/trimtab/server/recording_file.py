"""The file that a server records to, which logrotate may truncate, rename or delete at any time."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from io import FileIO
from pathlib import Path

from trimtab.core.files import append_whole
from trimtab.server.transcript import FORMAT_KEY, OPENING_BYTES, VERSION, is_recording

_HEADER = f'{{"{FORMAT_KEY}":{VERSION}}}\n'.encode()
_OWNER_ONLY = 0o600  # It holds users' prompts.


class RecordingFile:
    """It has one writer, and only whole lines are added to it. Every failure is an OSError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # A pipe or a device, as /dev/stdout may be, is only written to: its mode and its past are not ours.
        self._is_stream = path.is_fifo() or path.is_char_device()
        self._file = FileIO(path, "a", opener=_open_private) if self._is_stream else _claim(path)
        self._begun = False
        self._size = 0  # If the file has another, something else has changed it.
        try:
            self.follow_rotation()
        except OSError:
            self.close()
            raise

    def follow_rotation(self) -> bool:
        """Returns whether the recording has begun again, and so may lack all that was written before."""
        if not self._is_stream:
            self._follow_path()
        if self._begun and (self._is_stream or self._size == self._status().st_size):
            return False
        self._begun = False
        self.append(_HEADER if self._is_stream else self._lacking())
        self._size = self._status().st_size
        self._begun = True
        return True

    def append(self, lines: bytes) -> None:
        append_whole(self._file.fileno(), lines)
        self._size += len(lines)

    def close(self) -> None:
        self._file.close()

    def _status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def _follow_path(self) -> None:
        held = self._status()
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), held):
                return
        try:
            successor = _claim(self._path)
        except OSError:
            if held.st_nlink:  # The renamed file can still take the requests, so none is lost.
                return
            raise
        self._file.close()
        self._file = successor
        self._begun = False

    def _lacking(self) -> bytes:
        """What must come before more lines: the end of one that a kill has torn, and a header if there is none."""
        header = b"" if _check_opening(self._file).startswith(_HEADER) else _HEADER
        size = self._status().st_size
        is_torn = size > 0 and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
        return b"\n" + header if is_torn else header


def _open_private(name: str, flags: int) -> int:
    return os.open(name, flags, _OWNER_ONLY)


def _claim(path: Path) -> FileIO:
    """Nothing about the file is changed until it is known to be ours."""
    import fcntl  # Here, so that a server which records nothing starts on a system without it.

    file = FileIO(path, "a+", opener=_open_private)
    try:
        mode = os.fstat(file.fileno()).st_mode
        if not stat.S_ISREG(mode):
            raise OSError("it is not a regular file")
        _check_opening(file)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if stat.S_IMODE(mode) != _OWNER_ONLY:
            os.fchmod(file.fileno(), _OWNER_ONLY)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            raise OSError("another server is recording to it") from None
        raise
    return file


def _check_opening(file: FileIO) -> bytes:
    opening = os.pread(file.fileno(), OPENING_BYTES, 0)
    has_other_version = FORMAT_KEY.encode() in opening[: len(_HEADER)] and not opening.startswith(_HEADER)
    if opening and (has_other_version or not is_recording(opening)):
        raise OSError(f"it exists, and is not a recording of version {VERSION}")
    return opening
