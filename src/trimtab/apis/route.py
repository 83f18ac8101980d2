"""What a route is, in terms that need no web framework: a body in, and JSON or requests out."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trimtab.apis.body import Body
from trimtab.apis.dialect import Dialect
from trimtab.core.events import Event, Result
from trimtab.core.request import Request
from trimtab.engines.protocol import ModelInfo
from trimtab.errors import RequestError, TrimtabError, brief
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.backends.local.plan import Planner
    from trimtab.text.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class Served:
    """What routes may know of the model. A gateway has no tokenizer, and may not know the context."""

    name: str
    context: int | None = None
    slots: int = 1
    engine: str = ""
    tokenizer: Tokenizer | None = None
    info: ModelInfo = field(default_factory=ModelInfo)
    defaults: Knobs = field(default_factory=Knobs)  # The server's, over the model's own.
    stages: tuple[str, ...] = ()
    infill_template: str | None = None
    created: int = 0  # Unix time.
    planner: Planner | None = None  # A local model's.
    hold: Callable[..., None] = lambda *size, param: None  # The server's `Limits.hold`, for work that a route does.

    def check_model(self, body: Body, field: str = "model") -> None:
        """Take the field that names a model, and warn if it is another. Ollama's clients add a tag."""
        asked = body.take(field, str)
        if asked and self.name and asked not in (self.name, f"{self.name}:latest"):
            body.warnings.append(f"the model {brief(asked)} is not served; {self.name} answered")

    def vocabulary(self, needed_for: str, size: int = 0) -> Tokenizer:
        """`size` is how many characters or ids it will be given."""
        self.hold("tokenize_size", size, f"{needed_for} has {{}} characters or ids", param=needed_for)
        if self.tokenizer is None:
            raise RequestError(f"{needed_for} needs the model's tokenizer, and a gateway has none", param=needed_for)
        return self.tokenizer


class Reply(ABC):
    """One reply in an API's shape: `whole`, or else `chunks` for every event and then `end`.

    `index` is the place of the event's request in the `Call`. A stream that breaks ends with `failed`.
    """

    stream_type = "text/event-stream"

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Json | list[Any]: ...

    @abstractmethod
    def chunks(self, index: int, event: Event) -> Iterable[str]: ...

    def end(self) -> Iterable[str]:
        return ()

    def failed(self, error: Json) -> str:
        """`error` is in the route's error shape."""
        return server_event(error)


@dataclass(frozen=True)
class Call:
    requests: Sequence[Request]
    reply: Reply
    stream: bool = False


@dataclass(frozen=True)
class Work:
    """Slow work that needs no engine. The server holds `requests` to its limits, and calls `run` on another thread."""

    requests: Sequence[Request]
    run: Callable[[], Json]


@dataclass(frozen=True)
class Route:
    """Where routes share a method and path, the first that `claims` the body answers.

    `handle` may block. `dialect`, `properties` (JSON schemas of the other fields) and `required` describe the body
    in OpenAPI.
    """

    method: str
    path: str
    handle: Callable[[Body, Served], Call | Work | Json]
    error: Callable[[TrimtabError], Json]
    summary: str
    dialect: Dialect | None = None
    properties: Mapping[str, Json] = field(default_factory=dict)
    required: Sequence[str] = ()
    claims: Callable[[Mapping[str, Any]], bool] = lambda body: True


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def compact(value: object) -> str:
    """JSON without spaces, which llama.vim depends on. Some clients end a line at these three characters too."""
    text = _ENCODER.encode(value)
    if text.isascii():
        return text
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def encoded(text: str) -> bytes:
    """Half a surrogate pair, quoted from a request, goes out as the JSON escape that it came as."""
    return text.encode(errors="backslashreplace")


def server_event(data: object, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {compact(data)}\n\n"
