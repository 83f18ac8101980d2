"""A batch's output: OpenAI's lines, in the input's order, so that what is there says where to go on."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from trimtab.batch.tasks import ID_PREFIX, Task
from trimtab.endpoints import Endpoint
from trimtab.errors import RequestError, TrimtabError

Entry = dict[str, Any]
_OPENING = f'{{"id":"{ID_PREFIX}'.encode()


async def answered(endpoint: Endpoint, task: Task) -> Entry:
    """A line that could not be read is not sent."""
    line = task.line
    entry: Entry = {"id": task.id, "custom_id": line.custom_id, "response": None, "error": None}
    if line.fault:
        entry["error"] = {"code": "invalid_line", "message": f"line {line.number}: {line.fault}"}
    else:
        response = await endpoint.post(line.path, task.body, {})
        if response.status == 404 and task.names_model:  # No line is at fault, and each would fail alike.
            raise TrimtabError(response.error_message)
        entry["response"] = {"status_code": response.status, "request_id": response.request_id, "body": response.body}
        if response.status != 200:
            entry["error"] = {"code": "request_failed", "message": f"line {line.number}: {response.error_message}"}
    if task.setting:
        entry["sweep"] = task.setting
    return entry


def read_entries(path: Path) -> Iterator[Entry]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


@dataclass
class Tally:
    done: int = 0
    failed: int = 0
    first_failure: str | None = None
    warned: int = 0
    first_warning: str | None = None
    changed_at: int | None = None  # The first line of the output whose model has another fingerprint than before.
    _fingerprints: dict[str, object] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        self.done += 1
        if error := entry["error"]:
            self.failed += 1
            self.first_failure = self.first_failure or error["message"]
        elif isinstance(body := entry["response"]["body"], dict):
            if body.get("warnings"):
                self.warned += 1
                self.first_warning = self.first_warning or f"for {entry['custom_id']}: {body['warnings'][0]}"
            fingerprint = body.get("system_fingerprint")
            if self._fingerprints.setdefault(str(body.get("model")), fingerprint) != fingerprint:
                self.changed_at = self.changed_at or self.done

    def remarks(self) -> Iterator[str]:
        if self.changed_at:
            yield (
                f"warning: the system_fingerprint changes at line {self.changed_at} of the output, "
                "so the replies do not all come from the same weights, build and defaults"
            )
        if self.warned:
            yield f"{self.warned} have warnings. The first is {self.first_warning}"
        if self.failed:
            yield f"{self.failed} failed. The first is {self.first_failure}"


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.tally = Tally()
        self._path = path
        self._file = file

    def skip_finished(self, tasks: Iterator[Task]) -> None:
        """Advance `tasks` past those that the file holds, and drop a last line that a kill has cut short."""
        self._file.seek(0)
        end = 0
        for text in self._file:
            if _is_torn(text):
                self._file.truncate(end)
                return
            entry = self._parse(text)
            task = next(tasks, None)
            if task is None or task.id != entry["id"]:
                raise self._refusal("was made from another input, model or knobs")
            self.tally.add(entry)
            end += len(text)

    def write(self, entry: Entry) -> None:
        """Each line goes to the system at once, so that a kill loses none."""
        text = json.dumps(entry, ensure_ascii=False, separators=(",", ":")) + "\n"
        try:
            self._file.write(text.encode(errors="backslashreplace"))
            self._file.flush()
        except OSError as error:
            raise TrimtabError(f"cannot write {self._path}: {error.strerror}") from None
        self.tally.add(entry)

    def _parse(self, text: bytes) -> Entry:
        try:
            entry: Entry = json.loads(text) if text.startswith(_OPENING) else {}
        except ValueError:
            entry = {}
        if not {"custom_id", "response", "error"} <= entry.keys():
            raise self._refusal("is not as trimtab batch writes it")
        return entry

    def _refusal(self, cause: str) -> RequestError:
        place = f"{self._path}: line {self.tally.done + 1}"
        return RequestError(f"{place} {cause}. The file is untouched: name another --output, or delete it")


def _is_torn(text: bytes) -> bool:
    """The start of one of our lines. After a power cut, some file systems fill the rest with zeros."""
    return not text.endswith(b"\n") and _OPENING.startswith(text.rstrip(b"\0")[: len(_OPENING)])


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.exists() and not path.is_file():
        raise RequestError(f"{path}: must be a regular file, since a later run goes on from it")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None
    with file, _alone(path):
        yield Output(path, file)
        os.fsync(file.fileno())


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    lock_path = path.with_name(f".{path.name}.lock")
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
