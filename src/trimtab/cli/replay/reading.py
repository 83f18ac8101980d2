"""Reading a recording, a line at a time: one file, or several that were joined."""

from __future__ import annotations

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from trimtab.core.fingerprint import digest
from trimtab.errors import RequestError, brief
from trimtab.server.transcript import FORMAT_KEY, OPENING_BYTES, VERSION, RecordedModel, RecordedRequest, is_recording

MODEL = TypeAdapter(RecordedModel)
REQUEST = TypeAdapter(RecordedRequest)
Entry = tuple[RecordedModel, RecordedRequest]

_log = logging.getLogger(__name__)


@contextmanager
def snapshot(path: Path) -> Iterator[IO[bytes]]:
    """A copy that can be read again and again. The original may be a pipe, or grow with the replay's own requests."""
    with tempfile.TemporaryFile() as copy:
        try:
            with path.open("rb") as file:
                opening = file.read(OPENING_BYTES)
                if opening and not is_recording(opening):
                    raise RequestError(f"{path}: is not a recording, as trimtab serve --record writes one")
                copy.write(opening)
                shutil.copyfileobj(file, copy)
                copy.flush()
        except OSError as error:
            raise RequestError(f"{path}: {error.strerror}") from None
        yield copy


def read_recording(file: IO[bytes], *, warns: bool) -> Iterator[Entry]:
    """Each request, with the model that answered it. A damaged line is skipped, as after a kill.

    A model whose line was lost has only its name.
    """
    models: dict[str, RecordedModel] = {}
    file.seek(0)
    for number, line in enumerate(file, 1):
        try:
            data = json.loads(line) if line.strip() else {}
            if FORMAT_KEY in data:
                _check_version(number, data[FORMAT_KEY])
            elif "model" in data:
                model = MODEL.validate_python(data["model"])
                models[model.name] = model
            elif "request" in data:
                request = REQUEST.validate_python(data["request"])
                if not request.path.startswith("/"):  # It is appended to a server's address.
                    raise ValueError(request.path)
                yield models.get(request.model) or RecordedModel(request.model, "", {}), request
        except RequestError:
            raise
        except (ValueError, TypeError, RecursionError):
            if line.startswith(b'{"model"'):  # It may have replaced any of them.
                models.clear()
            if warns:
                _log.warning("warning: line %d is damaged, and skipped", number)


def without_repeats(entries: Iterator[Entry]) -> Iterator[Entry]:
    """A server records replays too. Replaying those beside their originals would double its recording each time."""
    seen = set()
    for model, request in entries:
        seeds = sorted((prompt.index, prompt.seed) for prompt in request.prompts)
        identity = digest([request.path, request.body, seeds])
        if not (request.is_replay and identity in seen):
            yield model, request
        seen.add(identity)


def _check_version(line: int, version: object) -> None:
    if version != VERSION:
        raise RequestError(
            f"line {line} has the format version {brief(version)}, and this Trimtab reads only {VERSION}"
        )
