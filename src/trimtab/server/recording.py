"""`Recorder`: writing requests to a recording, off the event loop."""

from __future__ import annotations

import json
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from trimtab.apis.body import Json
from trimtab.apis.route import Route, ServedModel
from trimtab.errors import RequestError
from trimtab.server.recording_file import RecordingFile
from trimtab.server.redaction import without_secrets
from trimtab.server.transcript import RecordedModel, RecordedRequest

_MOST_UNWRITTEN = 4096  # Requests held in memory for a disk or a pipe that has stalled.
_log = logging.getLogger(__name__)


class Recorder:
    """A failure to write is logged and counted, and fails no request."""

    def __init__(self, path: Path, loading: Mapping[str, Json]) -> None:
        """`loading` has an entry for each local model, by its name."""
        try:
            self._file = RecordingFile(path)
        except OSError as error:
            raise RequestError(f"cannot record to {path}: {error.strerror or error}") from None
        self._path = path
        self._loading = loading
        self._fingerprints: dict[str, str] = {}  # Of the file's last model line for each name.
        self._failing = False
        self._room = threading.Semaphore(_MOST_UNWRITTEN)
        self._writer = ThreadPoolExecutor(1, "trimtab-recorder")

    def add(self, request: RecordedRequest, route: Route, served: ServedModel, count_loss: Callable[[], None]) -> None:
        if not (request.prompts or request.vectors):
            return
        model = RecordedModel(request.model, served.fingerprint, dict(served.setup), self._loading.get(request.model))
        if self._room.acquire(blocking=False):
            self._writer.submit(self._try_to_write, request, route, model, count_loss)
        else:
            self._report("writing has stalled")
            count_loss()

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def _try_to_write(
        self, request: RecordedRequest, route: Route, model: RecordedModel, count_loss: Callable[[], None]
    ) -> None:
        try:
            self._write(replace(request, body=without_secrets(request.body, route)), model)
            self._failing = False
        except Exception as error:
            self._report(error)
            count_loss()
        finally:
            self._room.release()

    def _write(self, request: RecordedRequest, model: RecordedModel) -> None:
        lines = _line({"request": request})
        if self._file.follow_rotation():
            self._fingerprints.clear()
        if self._fingerprints.get(model.name) != model.fingerprint:
            lines = _line({"model": model}) + lines
        self._file.append(lines)
        self._fingerprints[model.name] = model.fingerprint

    def _report(self, cause: object) -> None:
        """Once for each spell of failures."""
        if not self._failing:
            _log.error("Requests are not being recorded to %s: %s", self._path, cause)
        self._failing = True


def _line(value: object) -> bytes:
    """ASCII, so that half a surrogate pair is kept too."""
    return json.dumps(value, default=vars, separators=(",", ":")).encode() + b"\n"
