"""Reading a recording, a line at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from trimtab.errors import RequestError, brief
from trimtab.server.recording import FORMAT_KEY, VERSION, RecordedModel, RecordedRequest

MODEL = TypeAdapter(RecordedModel)
REQUEST = TypeAdapter(RecordedRequest)
_LONGEST_HEADER = 1000


def read_recording(
    path: Path, damaged: Callable[[int], None] | None = None
) -> Iterator[tuple[RecordedModel, RecordedRequest]]:
    """Each request, with the model that answered it. `damaged` hears of each line that is skipped, as after a kill."""
    models: dict[str, RecordedModel] = {}
    try:
        with path.open("rb") as file:
            _check_header(path, file.readline(_LONGEST_HEADER))
            for number, line in enumerate(file, 2):
                try:
                    data = json.loads(line) if line.strip() else {}
                    if "model" in data:
                        model = MODEL.validate_python(data["model"])
                        models[model.name] = model
                    elif "request" in data:
                        request = REQUEST.validate_python(data["request"])
                        if not request.path.startswith("/"):  # It is appended to a server's address.
                            raise ValueError(request.path)
                        yield models[request.model], request
                except (ValueError, TypeError, KeyError, RecursionError):
                    if damaged:
                        damaged(number)
    except OSError as error:
        raise RequestError(f"{path}: {error.strerror}") from None


def _check_header(path: Path, line: bytes) -> None:
    try:
        version = json.loads(line)[FORMAT_KEY]
    except (ValueError, TypeError, KeyError):
        raise RequestError(f"{path}: is not a recording, as trimtab serve --record writes one") from None
    if version != VERSION:
        raise RequestError(f"{path}: has the format version {brief(version)}, and this Trimtab reads only {VERSION}")
