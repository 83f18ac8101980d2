"""What a route is, in terms that need no web framework: a body in, and JSON or requests out."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from trimtab.apis.body import Body
from trimtab.apis.dialect import Dialect
from trimtab.core.events import Event, Result, Token
from trimtab.core.request import Request
from trimtab.engines.protocol import ModelInfo
from trimtab.errors import RequestError, TrimtabError
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.text.tokenizer import Tokenizer

Json = dict[str, Any]


class LocalModel(Protocol):
    """What only a model in this process can do for a route. Both may be slow, so they belong in a `Work`."""

    def count_tokens(self, request: Request) -> int:
        """The length of the request's prompt. Raises whatever generating would refuse."""

    def redraw(self, request: Request, moment: str) -> Token:
        """The traced token that the request's knobs give at a position that an earlier trace named."""


@dataclass(frozen=True)
class Host:
    """What routes may use of the server. The defaults stand for no server, as in `translate`."""

    check_limit: Callable[..., None] = lambda name, size, what, param: None
    models: Callable[[], Sequence[ServedModel]] = tuple


@dataclass(frozen=True)
class ServedModel:
    """What routes may know of a model. A gateway has no tokenizer, and may not know the context."""

    name: str
    _: KW_ONLY
    context: int | None = None
    slots: int = 1
    engine: str = ""
    tokenizer: Tokenizer | None = None
    info: ModelInfo = field(default_factory=ModelInfo)
    defaults: Knobs = field(default_factory=Knobs)  # The server's, over the model's own.
    stages: tuple[str, ...] = ()
    infill_template: str | None = None
    created: int = 0  # Unix time.
    size: int = 0  # Bytes of weights.
    loaded: bool = True
    strict: bool = False
    local: LocalModel | None = None
    host: Host = Host()

    def answers_to(self, name: str) -> bool:
        """Ollama's clients add a tag."""
        return name in (self.name, f"{self.name}:latest")

    def all_models(self) -> Sequence[ServedModel]:
        return self.host.models() or (self,)

    def vocabulary(self, needed_for: str, size: int = 0) -> Tokenizer:
        """`size` is how many characters or ids it will be given."""
        self.host.check_limit("tokenize_size", size, f"{needed_for} has {{}} characters or ids", param=needed_for)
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
    handle: Callable[[Body, ServedModel], Call | Work | Json]
    error: Callable[[TrimtabError], Json]
    summary: str
    dialect: Dialect | None = None
    properties: Mapping[str, Json] = field(default_factory=dict)
    required: Sequence[str] = ()
    claims: Callable[[Mapping[str, Any]], bool] = lambda body: True
    needs_model: bool = True  # If not, no model is loaded for it.
    model_fields: tuple[str, ...] = ("model",)

    def model_in(self, fields: Mapping[str, Any]) -> str | None:
        names = (fields.get(key) for key in self.model_fields)
        return next((name for name in names if name and isinstance(name, str)), None)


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
