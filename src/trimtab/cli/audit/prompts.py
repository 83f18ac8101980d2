"""An audit's prompts as a batch's input, from such a file, a recording, or a list."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from trimtab.apis.body import Body, Json
from trimtab.apis.registry import ROUTES
from trimtab.apis.route import Call, ServedModel
from trimtab.apis.trimtab import TRIMTAB
from trimtab.apis.writing import write_request
from trimtab.cli.batch.bodies import with_knobs
from trimtab.cli.batch.lines import CHAT, COMPLETIONS, InputFile
from trimtab.cli.batch.survey import survey
from trimtab.cli.replay.reading import read_recording, without_repeats
from trimtab.errors import RequestError
from trimtab.knobs import Knobs
from trimtab.server.transcript import OPENING_BYTES, RecordedRequest, is_recording

Prompts: TypeAlias = str | os.PathLike[str] | Sequence[str | Mapping[str, Any]]
_log = logging.getLogger(__name__)


def read_prompts(prompts: Prompts, folder: Path, *, raw: bool, system: str | None) -> tuple[InputFile, int]:
    """The lines, and their number. Raises at the first that cannot be audited. `folder` is for a file of its own."""
    if isinstance(prompts, str | os.PathLike):
        path = Path(prompts)
        place = str(path)
        if _holds_recording(path):
            path = _written(folder / f"{path.stem}.jsonl", list(_recorded_lines(path)))
    else:
        place = "prompts"
        path = _written(folder / "prompts.jsonl", prompts)
    lines = InputFile(path, raw, system)
    if path.parent == folder and not path.stat().st_size:
        raise RequestError(f"{place}: holds no request for a text")
    found = survey(lines, None)
    if found.ambiguity:
        raise RequestError(f"{place}: {found.ambiguity}")
    for line in lines:
        fault = line.fault
        if line.path not in (CHAT, COMPLETIONS) or line.body.get("echo") or line.has_several_prompts:
            fault = f"an audit takes {CHAT}, and {COMPLETIONS} with one prompt and no echo"
        if fault:
            raise RequestError(f"{place}: line {line.number}: {fault}")
    return lines, found.line_count


def _holds_recording(path: Path) -> bool:
    with suppress(OSError):  # The survey says what is wrong.
        if path.is_file():
            with path.open("rb") as file:
                return is_recording(file.read(OPENING_BYTES))
    return False


def _written(path: Path, lines: Sequence[object]) -> Path:
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")
    return path


def _recorded_lines(path: Path) -> Iterator[Json]:
    with path.open("rb") as file:
        for _, recorded in without_repeats(read_recording(file, warns=True)):
            try:
                yield from _bodies(recorded)
            except RequestError as error:
                _log.warning("warning: %s is skipped: %s", recorded.id, error)


def _bodies(recorded: RecordedRequest) -> list[Json]:
    """Each prompt in OpenAI's form, whatever its API was, with the knobs and the seed that it ran under."""
    routes = (route for route in ROUTES if route.path == recorded.path and route.claims(recorded.body))
    route = next(routes, None)
    call = route and recorded.prompts and route.handle(Body(recorded.body), ServedModel(recorded.model))
    if not isinstance(call, Call) or any(request.echo or request.evaluate_only for request in call.requests):
        raise RequestError("it is no plain request for a text")
    bodies = []
    for prompt, request in zip(sorted(recorded.prompts, key=lambda each: each.index), call.requests, strict=False):
        body, losses = write_request(replace(request, knobs=Knobs(), defaults=Knobs()), TRIMTAB)
        if losses:
            raise RequestError(str(losses[0]))
        path = CHAT if "messages" in body else COMPLETIONS
        bodies.append(with_knobs(body, path, below=Knobs(**prompt.knobs), above=Knobs())[0])
    return bodies
