"""What the gateway needs to know of an API beyond its dialects: how to find its model, and how to read its streams."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypeVar, cast

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.rows import Field
from trimtab.apis.writing import Loss, Translation, write_request
from trimtab.core.callers import Caller
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.core.events import Token
from trimtab.core.fingerprint import Setup
from trimtab.core.models import ModelInfo
from trimtab.core.request import Chat, Request
from trimtab.errors import ModelError, RequestError, UpstreamError, brief
from trimtab.knobs import Knobs
from trimtab.text.probes import TemplateAbilities
from trimtab.text.tools import CallDelta

if TYPE_CHECKING:
    from trimtab.apis.api import Api

Parsed = TypeVar("Parsed")
Ending: TypeAlias = Literal["end_token", "stop_string", "length"]
Fetch: TypeAlias = Callable[[str, Json | None], Awaitable[bytes]]  # A path, and for a POST its body.
NOT_FOUND = "upstream_not_found"
FORBIDDEN = "upstream_forbidden"
# Servers, by the owner that they give their models.
TRIMTAB = "trimtab"
OLLAMA = "library"

ANY_TEXT = "(?s:.*)"
HOSTED_NAME = "[A-Za-z0-9_-]{1,64}"
# An upstream's template is out of reach, so a chat is fitted to what many refuse, or drop without a word.
UNSEEN_TEMPLATE = TemplateAbilities(
    shows_names=frozenset(), needs_user=True, several_systems=False, later_system=False, needs_results=True
)
_MOST_LISTED = 20


@dataclass(frozen=True)
class UpstreamModel:
    """What an upstream has said of its model: when it was asked, or in refusing a request."""

    name: str | None = None
    context: int | None = None
    slots: int | None = None
    vocab_size: int | None = None
    most_output: int | None = None  # It refuses a higher length limit.
    server: str = ""  # The program, if it is one that is known to imitate hosted APIs.
    setup: Setup = field(default_factory=dict)  # What else decides its texts.
    may_reason: bool = True
    has_plugin: bool = False  # Trimtab's own sampler runs inside it.
    stages: tuple[str, ...] = ()  # Those that can have knobs of their own.
    info: ModelInfo = field(default_factory=ModelInfo)
    keeps_callers_apart: bool = False  # By `cache_salt`.

    fits_chats: bool = False  # To its template, so that the gateway need not.
    knows_tools: bool = True
    abilities: TemplateAbilities = UNSEEN_TEMPLATE
    takes_reasoning: bool = True  # In past messages.
    takes_result_names: bool = True
    tool_name: str = ANY_TEXT  # A pattern for those that it takes,
    call_id: str = ANY_TEXT  # as is this.
    needs_json_named: bool = False  # It gives any JSON only to a chat that has the word.
    knows_only_max_tokens: bool = False  # And not `max_completion_tokens`.
    refused: frozenset[str] = frozenset()  # Of `Upstream.may_refuse`.

    def within_limit(self, knobs: Knobs) -> Knobs:
        if self.most_output and (knobs.max_output_tokens or 0) > self.most_output:
            return knobs.replace(max_output_tokens=max(self.most_output, knobs.min_output_tokens))
        return knobs


@dataclass(slots=True)
class UpstreamEvent:
    """One event of an upstream's stream. Counts are totals so far, and 0 or None where it does not say."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    tokens: Sequence[Token] = ()
    ending: Ending | None = None
    last_id: int | None = None  # The token that ended the text.
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    reasoning_tokens: int = 0
    closes: bool = False  # No event follows.
    was_cut: bool = False  # The prompt was, or else the context is full.
    fingerprint: str = ""
    template_date: str | None = None


class Upstream(ABC):
    health_path: ClassVar[str]
    key_header: ClassVar[str | None] = None  # Where the key goes, if not as a Bearer token.
    headers: ClassVar[Sequence[tuple[str, str]]] = ()
    scores_prompts: ClassVar[bool] = False
    forces_calls: ClassVar[bool] = True
    continues_unasked: ClassVar[bool] = False
    refuses_long_limits: ClassVar[bool] = False  # Where others cut a length limit to fit the context.
    most_stops: ClassVar[int] = 0  # So many stop strings are passed on; others are only matched here.
    may_refuse: ClassVar[tuple[str, ...]] = ()  # Fields that only some models take. A knob's has the knob's name.
    hints: ClassVar[tuple[str, ...]] = ()  # Fields, by their dotted paths, that only some requests may hold.
    embedding_options: ClassVar[tuple[str, ...]] = ()  # Those of an `EmbeddingRequest` that few can be given.
    may_skip_cache: ClassVar[bool] = False  # It honours `Request.reuse_cache`.
    may_shift: ClassVar[bool] = False  # It may write on past its context, by dropping part of the prompt.
    # By which a request is judged while the upstream cannot be asked.
    at_best: ClassVar[UpstreamModel] = UpstreamModel()

    def __init__(self, api: Api, fetch: Fetch) -> None:
        self._api = api
        self._fetch_bytes = fetch

    @abstractmethod
    async def describe(self, model: str | None) -> UpstreamModel: ...

    async def probe(self, remote: UpstreamModel) -> UpstreamModel:
        """Add what only a trial request shows."""
        return remote

    @abstractmethod
    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        """A request to stream one choice. `markers` are control tokens whose text must show in the stream."""

    @abstractmethod
    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent: ...

    def caller_fields(self, caller: Caller, remote: UpstreamModel, route: str | None) -> Json:
        """For a caller that has a name. A server that has no salt passes over the field."""
        if remote.server == TRIMTAB:
            return {name: value for name, value in (("cache_salt", caller.tenant), ("user", caller.user)) if value}
        return {"cache_salt": pseudonym(caller)}

    def unsent_ending(self, chat: Chat, remote: UpstreamModel) -> str:
        """Of a message that is continued. The model may write it again."""
        return ""

    def write_embedding(self, request: EmbeddingRequest) -> tuple[str, Json]:
        """A path and a body."""
        raise RequestError(f"{self._api.title}'s API has no embeddings", param="model")

    def read_embedding(self, payload: bytes) -> tuple[Sequence[list[float] | str], int]:
        """The vectors, each as numbers or as base64, and the count of tokens."""
        raise NotImplementedError

    def advice(self, refused: Sequence[str], remote: UpstreamModel) -> str | None:
        """How to make the upstream take some of these knobs, if there is a way."""
        return None

    async def filling_context(self, request: Request, remote: UpstreamModel) -> Request:
        """The request, with a length limit that is the rest of the context."""
        return with_limit(request, None)

    async def count_prompt(self, outgoing: Translation) -> int:
        """For a stream that was left before it gave the count. 0 if there is no way to learn it."""
        return 0

    async def answers_health_check(self) -> bool:
        """False if it offers none. Raises if it is unwell."""
        return await self._fetch_if_offered(self.health_path) is not None

    def _translated(self, request: Request, remote: UpstreamModel, target: Dialect | None = None) -> Translation:
        prompt = request.prompt
        target = target or self._api.target_for(prompt)
        if remote.server == TRIMTAB and request.knobs.template_date:
            target = _with_template_date(target)
        body, losses = write_request(request, target)
        if remote.name and "model" in target.parts:
            body["model"] = remote.name
        if "stream" in target.parts:
            body["stream"] = True
        if self.continues_unasked and isinstance(prompt, Chat):
            losses += _continuing_losses(prompt, target.title)
        return Translation(target.stream_path or target.path, body, tuple(losses))

    async def _fetch(self, shape: type[Parsed], path: str, body: Json | None = None) -> Parsed:
        """Empty, if the upstream does not offer the route."""
        reply = await self._fetch_if_offered(path, body)
        if reply is None:
            return shape()
        if is_error(reply):
            raise broken(f"to {path} is an error")
        return parse(shape, reply)

    async def _fetch_if_offered(self, path: str, body: Json | None = None) -> bytes | None:
        """A router, or a restricted key, may allow only the routes that generate."""
        try:
            return await self._fetch_bytes(path, body)
        except UpstreamError as error:
            if error.code not in (NOT_FOUND, FORBIDDEN):
                raise
            return None


@cache
def _with_template_date(target: Dialect) -> Dialect:
    return target.with_rows(Field("template_date"))


def pseudonym(caller: Caller) -> str:
    """One name for the tenant and the end user, for an upstream that has a place for one."""
    return hashlib.sha256(f"{caller.tenant}:{caller.user}".encode()).hexdigest()


def with_limit(request: Request, tokens: int | None) -> Request:
    if tokens == request.knobs.max_output_tokens:
        return request
    if tokens is None:
        return replace(request, knobs=request.knobs.replace(max_output_tokens=None))
    limit = Knobs(max_output_tokens=max(tokens, request.knobs.min_output_tokens))
    return replace(request, knobs=limit.over(request.knobs))


def broken(how: str) -> UpstreamError:
    return UpstreamError(f"the upstream's reply {how}", "upstream_broken")


@cache
def _validator(shape: Any) -> Callable[[bytes], Any]:
    from pydantic import TypeAdapter  # Here, so that only a gateway pays for the import.

    return TypeAdapter(shape).validator.validate_json


def parse(shape: type[Parsed], payload: bytes) -> Parsed:
    try:
        parsed: Parsed = _validator(cast(Any, shape))(payload)
    except ValueError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))  # type: ignore[attr-defined]
        raise broken(f"has a malformed {where}; check the dialect" if where else "is not the JSON expected") from None
    return parsed


def is_error(payload: bytes) -> bool:
    """Any event may be an error instead, and so may a reply with the status 200."""
    if b'"error"' not in payload:
        return False
    try:
        return bool(json.loads(payload).get("error"))
    except (ValueError, RecursionError, AttributeError):
        return False  # `parse` will say what is wrong with it.


def ending_of(reason: str | None, endings: Mapping[str, Ending]) -> Ending | None:
    """Any reason but those known, such as "abort" or "content_filter", leaves the reply unfinished."""
    if reason and reason not in endings:
        raise broken(f"was ended early: {reason}")
    return endings[reason] if reason else None


def choose_model(model: str | None, names: Sequence[str]) -> str | None:
    """The model that was named, or else the only one. An upstream that lists none is taken on trust."""
    if model in names or not names:
        return model
    if model is None and len(names) == 1:
        return names[0]
    problem = "has several models, so name one" if model is None else f"has no model {brief(model)}"
    listed = [*names[:_MOST_LISTED], "…"] if len(names) > _MOST_LISTED else names
    raise ModelError(f"the upstream {problem}; it has {', '.join(listed)}")


def _continuing_losses(chat: Chat, title: str) -> list[Loss]:
    """For an upstream that goes by the last message's role, whatever it is told."""
    if chat.continue_final == (chat.messages[-1]["role"] == "assistant"):
        return []
    if chat.continue_final:
        return [Loss("continue_final_message", "impossible", f"{title} continues only an assistant's message")]
    return [Loss("messages", "approximate", f"{title} may continue an assistant's last message")]
