"""The lines of a recording: requests, with their seeds and tokens, and models. docs/deployment.md has the format."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from trimtab.apis.body import Json
from trimtab.apis.route import Call, EmbeddingCall, ServedModel
from trimtab.core.embeddings import Embeddings
from trimtab.core.events import Delta, Event, Start
from trimtab.core.fingerprint import digest

FORMAT_KEY = "trimtab_recording"
VERSION = 1
OPENING_BYTES = 1000  # Enough of a file to tell whether it is a recording.
_HEADER_START = rb'\{\s*"trimtab_recording"\s*:'
_MODEL_START = rb'\{"model":\{"name":".*","fingerprint":"fp_'
_REQUEST_START = rb'\{"request":\{"id":"[^"]+","time":"[^"]+","path":"/'


def is_recording(opening: bytes) -> bool:
    """Rotation may have taken its first lines, so any kind of line may open it."""
    return any(re.match(start, opening) for start in (_HEADER_START, _MODEL_START, _REQUEST_START))


@dataclass
class RecordedChoice:
    """`ending` is the cause of its end, or None if the request failed or its client left before that."""

    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # Each token's text.
    reasoning: str = ""
    text: str = ""
    calls: str = ""  # Their names and arguments, run together. Their ids are random.
    ending: str | None = None


@dataclass
class RecordedPrompt:
    index: int  # Its place among the request's prompts.
    seed: int | None  # None if an upstream was sent none.
    knobs: dict[str, Any]  # With every default filled in.
    prompt_tokens: int  # 0 if an upstream did not count them.
    choices: list[RecordedChoice]
    upstream: str = ""  # A hash of the fingerprint that an upstream gave its reply.

    @property
    def has_seed(self) -> bool:
        """A gateway's recording may have 0 where there was none, and then the knobs lack it."""
        return self.seed is not None and "seed" in self.knobs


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
    error_status: int | None = None  # If it failed midway.
    is_replay: bool = False
    is_private: bool = False  # Whether its caller was kept apart from others, by a key, a salt or an end user.

    @classmethod
    def of(cls, request_id: str, path: str, body: Json, call: Call | EmbeddingCall, served: ServedModel) -> Self:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        if isinstance(call, Call):  # An adapter's request is its model's, and has a fingerprint of its own.
            return cls(request_id, now, path, body | call.recalled, served.base or served.name, call.reply.id)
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
                if event.start.upstream_fingerprint:
                    prompt.upstream = digest(event.start.upstream_fingerprint)

    def see_embeddings(self, embeddings: Embeddings) -> None:
        self.vectors = [hashlib.sha256(row.tobytes()).hexdigest()[:12] for row in embeddings.vectors]


@dataclass
class RecordedModel:
    """It stands before the requests that it answered. `loading` says how to load it again, unless it is a gateway's."""

    name: str
    fingerprint: str
    setup: dict[str, Any]
    loading: dict[str, Any] | None = None
