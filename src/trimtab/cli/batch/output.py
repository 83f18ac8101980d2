"""A batch's output file: an entry for each task, in the input's order, so that what is there says where to go on.

An entry that replaces another is first appended to a journal beside the file. `settle` then writes the file anew and
renames it. So a kill or a full disk, at any moment, loses no reply.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import groupby
from pathlib import Path

from filelock import FileLock, Timeout

from trimtab.cli.batch.entries import Entry
from trimtab.cli.batch.tasks import ID_PREFIX, VERSION, Batch, BatchTask
from trimtab.cli.writing import hidden_beside, replacing, writing
from trimtab.core.files import append_whole
from trimtab.errors import RequestError

Held = tuple[BatchTask, Entry]
_OPENING = f'{{"id":"{ID_PREFIX}'.encode()
_VERSIONED = re.compile(re.escape(_OPENING) + rb"(\d{1,4})_")


class Output:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.resolve()  # A link stays a link.
        self._journal = hidden_beside(path, "journal")

    def held(self, tasks: Iterator[BatchTask]) -> Iterator[Held]:
        """Advances `tasks` past those that the file holds. Raises if the file is not theirs.

        An error may be that of a line which has been mended since, and it holds nothing that could be lost.
        """
        with self._file.open("rb") as file:
            for place, text in enumerate(file):
                if _is_torn(text, is_first=place == 0):
                    return
                entry = self._parse(place, text)
                task = next(tasks, None)
                if task is None or not (task.id == entry["id"] or entry["error"]):
                    raise self._refusal(place, "was made from another input, model or knobs")
                yield task, entry

    def by_line(self, batch: Batch) -> Iterator[list[Held]]:
        """Each line's entries, one for each setting. The models' parts of the file are read side by side."""

        def part(model: str | None) -> Iterator[list[Held]]:
            own = (held for held in self.held(batch.tasks()) if held[0].model == model)
            return (list(entries) for _, entries in groupby(own, lambda held: held[0].line.index))

        for parts in zip(*map(part, batch.models), strict=True):
            yield [held for entries in parts for held in entries]

    def append(self, entry: Entry) -> None:
        with writing(self.path):
            _append(self._file, _encoded(entry))

    def replace(self, place: int, old_id: str, entry: Entry) -> None:
        """Places must rise from one `settle` to the next."""
        with writing(self.path):
            if not self._journal.exists():
                self._journal.touch()
                shutil.copymode(self._file, self._journal)
            _append(self._journal, f"{place} {old_id} ".encode() + _encoded(entry))

    def drop_torn_line(self) -> None:
        """Only once `held` has found the file to be this batch's."""
        with writing(self.path), self._file.open("r+b") as file:
            whole = sum(len(text) for text in file if text.endswith(b"\n"))
            if whole < file.tell():
                file.truncate(whole)

    def settle(self) -> None:
        if not self._journal.exists():
            return
        with replacing(self.path) as new, self._file.open("rb") as old, self._journal.open("rb") as journal:
            changes = (text.split(b" ", 2) for text in journal if text.endswith(b"\n"))
            change = next(changes, None)
            for place, text in enumerate(old):
                if change and change[0] == b"%d" % place:
                    is_meant = text.startswith(b'{"id":"%s"' % change[1])  # The file may be another by now.
                    text = change[2] if is_meant else text
                    change = next(changes, None)
                new.write(text)
        self._journal.unlink()

    def _parse(self, place: int, text: bytes) -> Entry:
        try:
            entry: Entry = json.loads(text) if text.startswith(_OPENING) else {}
        except ValueError:
            entry = {}
        if not {"custom_id", "response", "error"} <= entry.keys() or not (entry["response"] or entry["error"]):
            raise self._refusal(place, "is not as trimtab batch writes it")
        return entry

    def _refusal(self, place: int, cause: str) -> RequestError:
        advice = "The file is untouched: name another --output, or delete it"
        return RequestError(f"{self.path}: line {place + 1} {cause}. {advice}")


def version_of(path: Path) -> int:
    """An output keeps the version that it began with."""
    opening = None
    with suppress(OSError):  # `open_output` says what is wrong.
        if path.is_file():
            with path.open("rb") as file:
                opening = _VERSIONED.match(file.read(len(_OPENING) + 5))
    version = int(opening[1]) if opening else VERSION
    if version > VERSION:
        raise RequestError(f"{path}: was written by a later release of Trimtab, in version {version} of the format")
    return version


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise RequestError(f"{path}: must be a regular file, since a later run goes on from it")
    if not path.resolve().parent.is_dir():
        raise RequestError(f"cannot write {path}: there is no such folder")
    with ExitStack() as stack:
        with writing(path):
            file = stack.enter_context(path.open("ab"))
            stack.enter_context(_alone(path))
        output = Output(path)
        output.settle()  # What a run that was killed has left.
        stack.callback(output.settle)
        yield output
        with writing(path):
            os.fsync(file.fileno())


def _encoded(entry: Entry) -> bytes:
    return json.dumps(entry, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace") + b"\n"


def _append(path: Path, line: bytes) -> None:
    with path.open("ab", buffering=0) as file:
        append_whole(file.fileno(), line)


def _is_torn(text: bytes, *, is_first: bool) -> bool:
    """The start of one of our lines. After a power cut, some file systems fill the rest with zeros."""
    start = text.rstrip(b"\0")[: len(_OPENING)]
    return not text.endswith(b"\n") and _OPENING.startswith(start) and bool(start or not is_first)


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock_path = hidden_beside(path, "lock")
    lock = FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise RequestError(f"{path}: another trimtab batch is writing it") from None
    try:
        yield
    finally:
        lock.release()
        lock_path.unlink(missing_ok=True)
