"""What a route is, in terms that need no web framework: a body in, and JSON or requests out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from trimtab.apis.body import Body, Json, ModelBody, declared_fields
from trimtab.apis.dialect import Dialect
from trimtab.apis.reply import Reply
from trimtab.core.adapters import Adapter, adapted
from trimtab.core.callers import Caller
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Event, Token
from trimtab.core.fingerprint import Setup, fingerprint_of
from trimtab.core.models import ModelInfo, ModelKind
from trimtab.core.pictures import Picture
from trimtab.core.request import Request
from trimtab.errors import RequestError, TrimtabError
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.apis.store import Store
    from trimtab.text.tokenizer import Tokenizer


class LocalModel(Protocol):
    """What only a model in this process can do for a route. Its methods may be slow, so they belong in a `Work`."""

    def count_tokens(self, request: Request) -> int:
        """The length of the request's prompt. Raises whatever generating would refuse."""

    @property
    def picture_marker(self) -> str:
        """What its chat template writes for a picture."""

    def redraw(self, request: Request, name: str) -> Token:
        """The traced token that the request's knobs give at a position that an earlier trace named."""


@dataclass(frozen=True)
class Host:
    """What routes may use of the server. The defaults stand for no server, as in `translate`."""

    check_limit: Callable[..., None] = lambda name, size, what, param: None
    models: Callable[[], Sequence[ServedModel]] = tuple
    store: Store | None = None
    caller: Caller = field(default_factory=Caller)
    limits: Mapping[str, int] = field(default_factory=dict)  # By the names that `check_limit` takes.


@dataclass(frozen=True)
class ServedModel:
    """What routes may know of a model. A gateway has no tokenizer, and may not know the context."""

    name: str
    _: KW_ONLY
    kind: ModelKind = "language"  # A gateway does not know.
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
    gpu_share: float = 0.0  # Of its layers.
    dimensions: int = 0  # Of an embedding model's vectors.
    setup: Setup = field(default_factory=dict)
    adapters: Mapping[str, str] = field(default_factory=dict)  # Their digests, by name.
    base: str | None = None  # Its model's name, if this is an adapter.
    loaded: bool = True
    expires: float | None = None  # Unix time, or infinity. None for a model that is never unloaded.
    strict: bool = False
    local: LocalModel | None = None
    host: Host = field(default_factory=Host)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.setup)

    def answers_to(self, name: str) -> bool:
        return _plain(name) == _plain(self.name)

    def adapter_named(self, name: str) -> str | None:
        return (
            name if name in self.adapters else next((own for own in self.adapters if _plain(own) == _plain(name)), None)
        )

    def with_adapter(self, adapter: Adapter) -> ServedModel:
        """It has the adapter's name, and a fingerprint of its own."""
        setup = adapted(self.setup, adapter, self.adapters)
        return replace(self, name=adapter.name, base=self.name, setup=setup)

    def all_models(self) -> Sequence[ServedModel]:
        """Each is followed by its adapters."""
        models = self.host.models() or (self,)
        return [each for model in models for each in (model, *map(model.with_adapter, map(Adapter, model.adapters)))]

    def new_pictures(self) -> list[Picture] | None:
        """For `checked_messages`. A model that is not known to be text only gets them."""
        return None if self.info.sees is False else []

    def vocabulary(self, needed_for: str, size: int = 0) -> Tokenizer:
        """`size` is how many characters or ids it will be given."""
        self.host.check_limit("tokenize_size", size, f"{needed_for} has {{}} characters or ids", param=needed_for)
        if self.kind != "language":
            does = "embeds" if self.kind == "embedding" else "ranks"
            raise RequestError(f"{needed_for} needs a language model, and {self.name} only {does}", param=needed_for)
        if self.tokenizer is None:
            raise RequestError(f"{needed_for} needs the model's tokenizer, and a gateway has none", param=needed_for)
        return self.tokenizer


def _plain(name: str) -> str:
    """Ollama's clients add a tag, and ignore case."""
    return name.casefold().removesuffix(":latest")


@dataclass(frozen=True)
class Call:
    """Requests for the backend to generate, and the reply that its events go to."""

    requests: Sequence[Request]
    reply: Reply
    stream: bool = False
    # If the body refers to what the server has stored: fields that replace its own, so that any server can replay it.
    recalled: Json = field(default_factory=dict)
    # If the call ends early, this is given the events that were generated and never yielded.
    on_unread: Callable[[list[tuple[int, Event]]], object] = lambda events: None
    on_accepted: Callable[[], object] = lambda: None  # Called before it waits, for a slot or for an upstream.


@dataclass(frozen=True)
class Work:
    """Slow work that generates nothing. The server checks `requests` against its limits, and runs it on a thread."""

    requests: Sequence[Request]
    run: Callable[[], Json]


@dataclass(frozen=True)
class EmbeddingCall:
    request: EmbeddingRequest
    reply: Callable[[Embeddings], Json | list[Json]]


@dataclass(frozen=True)
class Unloading:
    """The server unloads the body's model, and then answers."""

    reply: Json


Outcome: TypeAlias = Call | Work | EmbeddingCall | Unloading | Json


def any_body(body: Mapping[str, Any]) -> bool:
    return True


def with_any_of(*names: str) -> Callable[[Mapping[str, Any]], bool]:
    """A test for the bodies that hold one of these fields."""
    return lambda body: any(body.get(name) is not None for name in names)


@dataclass(frozen=True)
class Route:
    """`handle` may block. Where routes share a method and path, the first that `claims` the body answers."""

    method: str
    path: str
    handle: Callable[[Body, ServedModel], Outcome]
    error: Callable[[TrimtabError], Json]
    summary: str  # OpenAPI leaves out a route that has none.
    _: KW_ONLY
    body: type = ModelBody
    dialect: Dialect | None = None
    reply: object = None  # The type of a whole reply, for OpenAPI.
    claims: Callable[[Mapping[str, Any]], bool] = any_body
    needs_model: bool = True  # If not, no model is loaded for it.
    kind: ModelKind | None = None  # A body that names no model goes to the first of this kind.
    only_describes: bool = False  # If so, a model that has been loaded before is not loaded again for it.
    model_fields: tuple[str, ...] = ("model",)

    @property
    def properties(self) -> Json:
        """The body's fields that are not knobs, with their types."""
        return declared_fields(self.body)

    def model_in(self, fields: Mapping[str, Any]) -> str | None:
        names = (fields.get(key) for key in self.model_fields)
        return next((name for name in names if name and isinstance(name, str)), None)
