"""What the gateway needs to know of each kind of upstream, beyond the tables in `trimtab.apis`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from trimtab.apis.registry import api_named
from trimtab.apis.route import Json
from trimtab.apis.target import Loss
from trimtab.apis.writing import write_request
from trimtab.backends.gateway.failures import FORBIDDEN, NOT_FOUND, broken
from trimtab.backends.gateway.transport import Transport
from trimtab.core.events import UNKNOWN_ID, Token
from trimtab.core.request import Chat, Request
from trimtab.engines.protocol import ModelInfo
from trimtab.errors import ModelError, UpstreamError, brief
from trimtab.text.tool_calls import CallDelta

Shape = TypeVar("Shape", bound=BaseModel)
Ending: TypeAlias = Literal["end_token", "stop_string", "length"]
Number = Annotated[float, Field(le=math.inf)]  # Not NaN.


@dataclass(frozen=True)
class Remote:
    """What an upstream has said of its model."""

    name: str | None = None
    context: int | None = None
    slots: int | None = None
    vocab_size: int | None = None
    knows_tools: bool = True
    info: ModelInfo = field(default_factory=ModelInfo)


@dataclass(slots=True)
class Piece:
    """One event of an upstream's stream. Counts are totals so far, and 0 where the event does not say."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    tokens: Sequence[Token] = ()
    ending: Ending | None = None
    last_id: int | None = None  # The token that ended the text.
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    closes: bool = False  # No event follows.


@dataclass
class Outgoing:
    """A request in the upstream's terms."""

    path: str
    body: Json
    losses: list[Loss]


class Frame(BaseModel):
    """Any event may be an error instead, so every field of every event has a default."""

    error: Any = None


class ErrorFrame(Exception):
    """The event is an error."""


class Scored(BaseModel):
    """A token, as OpenAI's chat, llama.cpp and Ollama write one."""

    id: int = UNKNOWN_ID
    token: str = ""
    data: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: Number | None = None  # JSON has no -inf, so it comes as null.
    prob: Number | None = None
    top: list[Scored] | None = Field(None, validation_alias=AliasChoices("top_logprobs", "top_probs"))

    def as_token(self) -> Token:
        unknown = math.log(self.prob) if self.prob and self.prob > 0 else -math.inf
        data = self.token.encode() if self.data is None else bytes(self.data)
        top = tuple(other.as_token() for other in self.top or ())
        return Token(self.id, data, logprob=unknown if self.logprob is None else self.logprob, top=top)


class Upstream(ABC):
    dialect: ClassVar[str]
    health_path: ClassVar[str]
    scores_prompts: ClassVar[bool] = False
    forces_calls: ClassVar[bool] = True
    continues_unasked: ClassVar[bool] = False
    refuses_long_limits: ClassVar[bool] = False  # Where others cut a length limit to fit the context.
    most_stops: ClassVar[int] = 0  # So many stop strings are passed on; others are only matched here.

    def __init__(self, transport: Transport) -> None:
        self._transport, self._api = transport, api_named(self.dialect, "dialect")

    @abstractmethod
    async def describe(self, model: str | None) -> Remote: ...

    @abstractmethod
    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        """A request to stream one choice. `markers` are control tokens whose text must show in the stream."""

    @abstractmethod
    def read(self, outgoing: Outgoing, payload: bytes) -> Piece: ...

    async def count_prompt(self, outgoing: Outgoing) -> int:
        """For a stream that was left before it gave the count. 0 if there is no way to learn it."""
        return 0

    async def check_health(self) -> None:
        await self._fetch_if_offered(self.health_path)

    def _translated(self, request: Request, remote: Remote, path: str | None = None) -> Outgoing:
        prompt = request.prompt
        target = self._api.target(path) if path else self._api.target_for(prompt)
        body, losses = write_request(request, target)
        body |= {
            name: value for name, value in (("model", remote.name), ("stream", True)) if value and name in target.parts
        }
        if self.continues_unasked and isinstance(prompt, Chat):
            losses += _continuing_losses(prompt, target.title)
        return Outgoing(str(target.stream_path or target.path), body, losses)

    async def _fetch(self, shape: type[Shape], path: str, body: Json | None = None) -> Shape:
        reply = await self._fetch_if_offered(path, body)
        try:
            return shape() if reply is None else parse(shape, reply)
        except ErrorFrame:
            raise broken(f"to {path} is an error") from None

    async def _fetch_if_offered(self, path: str, body: Json | None = None) -> bytes | None:
        """A router, or a restricted key, may allow only the routes that generate."""
        try:
            return await self._transport.fetch(path, body)
        except UpstreamError as error:
            if error.code not in (NOT_FOUND, FORBIDDEN):
                raise
            return None


def parse(shape: type[Shape], payload: bytes) -> Shape:
    try:
        frame = shape.model_validate_json(payload)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise broken(f"has a malformed {where}; check the dialect" if where else "is not the JSON expected") from None
    if isinstance(frame, Frame) and frame.error:
        raise ErrorFrame
    return frame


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
    raise ModelError(f"the upstream {problem}; it has {', '.join(names[:20])}{', …' * (len(names) > 20)}")


def _continuing_losses(chat: Chat, title: str) -> list[Loss]:
    """For an upstream that goes by the last message's role, whatever it is told."""
    if chat.continue_final == (chat.messages[-1]["role"] == "assistant"):
        return []
    if chat.continue_final:
        return [Loss("continue_final_message", "impossible", f"{title} continues only an assistant's message")]
    return [Loss("messages", "approximate", f"{title} may continue an assistant's last message")]
