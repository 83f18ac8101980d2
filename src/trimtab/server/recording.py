"""A recording: requests with their seeds and tokens, as lines of JSON. docs/replay.md describes the format."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from trimtab.apis.body import Json
from trimtab.apis.reply import Reply
from trimtab.apis.route import Call, EmbeddingCall, ServedModel
from trimtab.core.embeddings import Embeddings
from trimtab.core.events import Delta, Event, Result, Start
from trimtab.core.request import Request
from trimtab.errors import RequestError, bad_field
from trimtab.knobs import Knobs

FORMAT_KEY = "trimtab_recording"
VERSION = 1
REPLAY_HEADER = "x-trimtab-replay"
_SECRET = re.compile(r"(.*[_-])?(api[_-]?key|authorization|(access|auth|api)[_-]?token|password|secret)", re.IGNORECASE)
_HOLDS_SECRETS = ("metadata", "headers", "extra_headers", "extra_body", "mcp_servers")
_log = logging.getLogger(__name__)


@dataclass
class RecordedChoice:
    """`ending` is the cause of its end, or None if the client left before that."""

    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # Each token's text.
    reasoning: str = ""
    text: str = ""
    calls: str = ""  # Their names and arguments, run together. Their ids are random.
    ending: str | None = None


@dataclass
class RecordedPrompt:
    index: int  # Its place among the request's prompts.
    seed: int
    knobs: dict[str, Any]  # With every default filled in.
    prompt_tokens: int
    choices: list[RecordedChoice]


@dataclass
class RecordedRequest:
    id: str
    time: str
    path: str
    body: dict[str, Any]
    model: str
    reply_id: str | None = None
    prompts: list[RecordedPrompt] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)  # A hash of each embedding.

    @classmethod
    def of(cls, request_id: str, path: str, body: Json, call: Call | EmbeddingCall, served: ServedModel) -> Self:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        if isinstance(call, Call):
            return cls(request_id, now, path, body | call.recalled, served.name, call.reply.id)
        return cls(request_id, now, path, body, served.name)

    def see(self, index: int, event: Event) -> None:
        if isinstance(event, Start):
            choices = [RecordedChoice() for _ in range(event.knobs.n)]
            self.prompts.append(RecordedPrompt(index, event.seed, event.knobs.to_dict(), event.prompt_tokens, choices))
            return
        prompt = next(prompt for prompt in reversed(self.prompts) if prompt.index == index)
        choice = prompt.choices[event.choice]
        if isinstance(event, Delta):
            choice.tokens += [token.id for token in event.tokens]
            choice.pieces += [token.text for token in event.tokens]
            choice.reasoning += event.reasoning
            choice.text += event.text
            choice.calls += "".join((call.name or "") + call.arguments for call in event.calls)
        else:
            choice.ending = event.cause
            if event.start:
                prompt.prompt_tokens = event.start.prompt_tokens

    def see_embeddings(self, embeddings: Embeddings) -> None:
        self.vectors = [hashlib.sha256(row.tobytes()).hexdigest()[:12] for row in embeddings.vectors]


@dataclass
class RecordedModel:
    """It stands before the requests that it answered. `loading` says how to load it again, unless it is a gateway's."""

    name: str
    fingerprint: str
    setup: dict[str, Any]
    loading: dict[str, Any] | None = None

    @classmethod
    def of(cls, served: ServedModel) -> RecordedModel:
        return cls(served.name, served.fingerprint, dict(served.setup))


def seeds_header(request: RecordedRequest) -> str:
    """Each prompt's seed, in order. One that had not begun when its client left has none."""
    seeds = {prompt.index: str(prompt.seed) for prompt in request.prompts}
    return ",".join(seeds.get(index, "") for index in range(max(seeds, default=0) + 1)) or ","


def as_replay(
    call: Call | EmbeddingCall, seeds: str, transcript: RecordedRequest, served: ServedModel
) -> Call | EmbeddingCall:
    """The same work, with `transcript` as its reply."""
    reply = _TranscriptReply(transcript, served)
    if isinstance(call, Call):
        return Call(_with_seeds(call.requests, seeds), reply)
    return EmbeddingCall(call.request, lambda embeddings: reply.whole(()))


class _TranscriptReply(Reply):
    def __init__(self, transcript: RecordedRequest, served: ServedModel) -> None:
        super().__init__()
        self._transcript = transcript
        self._served = served

    def whole(self, results: Sequence[Result]) -> Json:
        return {"model": asdict(RecordedModel.of(self._served)), "request": asdict(replace(self._transcript, body={}))}


def _with_seeds(requests: Sequence[Request], header: str) -> list[Request]:
    """A recorded seed stands in for the one that would be drawn."""
    seeded = list(requests)
    for index, seed in enumerate(header.split(",")[: len(requests)]):
        if not re.fullmatch(r"(-?[0-9]{1,20})?", seed):
            raise bad_field(REPLAY_HEADER, header, "must be seeds, with commas between them")
        if seed:
            seeded[index] = replace(seeded[index], knobs=seeded[index].knobs.over(Knobs(seed=int(seed))))
    return seeded


def _as_json(value: object) -> str:
    """ASCII, so that half a surrogate pair is kept too."""
    return json.dumps(value, default=vars, separators=(",", ":"))


class Recorder:
    """Appends on a thread of its own. A failure to write is logged, and fails no request."""

    def __init__(self, path: Path, loading: Mapping[str, dict[str, Any]]) -> None:
        """`loading` has an entry for each local model, by its name."""
        self._path = path
        self._loading = loading
        self._fingerprints: dict[str, str] = {}  # Of the last model line for each name.
        self._failing = False
        try:
            # It holds users' prompts, so only its owner may read it.
            self._file = open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        except OSError as error:
            raise RequestError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._begin()
        except OSError as error:
            self._file.close()
            raise RequestError(f"cannot record to {path}: {error.strerror or error}") from None
        self._writer = ThreadPoolExecutor(1, "trimtab-recorder")

    def add(self, request: RecordedRequest, served: ServedModel) -> None:
        if request.prompts or request.vectors:
            self._writer.submit(self._write, request, RecordedModel.of(served))

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def _begin(self) -> None:
        header = f"{_as_json({FORMAT_KEY: VERSION})}\n".encode()
        self._file.seek(0)
        found = self._file.read(len(header))
        if not found:
            self._append(header)
        elif found != header:
            raise OSError(f"it exists, and is not a recording of version {VERSION}")
        self._end_torn_line()

    def _write(self, request: RecordedRequest, model: RecordedModel) -> None:
        lines: list[dict[str, object]] = []
        if self._fingerprints.get(model.name) != model.fingerprint:
            model.loading = self._loading.get(model.name)
            lines.append({"model": model})
        lines.append({"request": replace(request, body=_without_secrets(request.body))})
        try:
            if self._failing:
                self._end_torn_line()
            self._append("".join(f"{_as_json(line)}\n" for line in lines).encode())
        except OSError as error:
            if not self._failing:
                _log.error("Requests are not being recorded to %s: %s", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False
            self._fingerprints[model.name] = model.fingerprint

    def _end_torn_line(self) -> None:
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":
            self._append(b"\n")

    def _append(self, data: bytes) -> None:
        while data:
            data = data[self._file.write(data) :]


def _without_secrets(body: Mapping[str, Any]) -> dict[str, Any]:
    """Some clients put a key in the body. A schema's property of such a name is no secret, and must stay."""
    kept = {key: value for key, value in body.items() if not _SECRET.fullmatch(key) and key not in _HOLDS_SECRETS}
    if isinstance(tools := kept.get("tools"), list):  # A hosted tool may have credentials.
        kept["tools"] = [_without_secrets(tool) if isinstance(tool, dict) else tool for tool in tools]
    return kept
