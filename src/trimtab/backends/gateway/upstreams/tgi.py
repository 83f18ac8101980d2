"""Text Generation Inference: its own route for text, and OpenAI's for a chat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, Field, RootModel

from trimtab.apis.openai.targets import CHAT_PATH
from trimtab.backends.gateway.upstreams.openai import read_chunk
from trimtab.backends.gateway.upstreams.upstream import (
    Ending,
    Frame,
    Number,
    Outgoing,
    Piece,
    Remote,
    Upstream,
    ending_of,
    parse,
)
from trimtab.core.events import Token
from trimtab.core.request import Request

_ENDINGS: dict[str, Ending] = {"eos_token": "end_token", "stop_sequence": "stop_string", "length": "length"}


class _Info(Frame):
    model_id: str | None = None
    max_total_tokens: int | None = None
    max_concurrent_requests: int | None = None


class _Token(BaseModel):
    id: int
    text: str
    logprob: Number | None = None
    special: bool = False

    def as_token(self) -> Token:
        return Token(self.id, self.text.encode(), self.special, -math.inf if self.logprob is None else self.logprob)


class _Details(BaseModel):
    finish_reason: str
    generated_tokens: int = 0
    input_length: int = 0


class _Chunk(Frame):
    token: _Token | None = None
    top_tokens: list[_Token] | None = None
    details: _Details | None = None


class _Tokens(RootModel[list[Any]]):
    root: list[Any] = Field(default_factory=list)


class _ChatTokens(Frame):
    tokenize_response: _Tokens = _Tokens()


class TGI(Upstream):
    dialect, health_path = "tgi", "/health"
    continues_unasked = refuses_long_limits = True

    async def describe(self, model: str | None) -> Remote:
        info = await self._fetch(_Info, "/info")
        return Remote(model or info.model_id, info.max_total_tokens, info.max_concurrent_requests)

    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        outgoing = self._translated(request, remote)
        if outgoing.path == CHAT_PATH:
            outgoing.body |= {"stream_options": {"include_usage": True}}
        else:
            outgoing.body.setdefault("parameters", {})["details"] = True
        return outgoing

    def read(self, outgoing: Outgoing, payload: bytes) -> Piece:
        if outgoing.path == CHAT_PATH:
            piece = read_chunk(payload)
            # After a tool call no chunk has a finish reason, and only the usage shows that the reply is complete.
            only_usage = piece.output_tokens and not (piece.text or piece.calls or piece.ending)
            return replace(piece, ending="end_token") if only_usage else piece
        chunk, piece = parse(_Chunk, payload), Piece()
        if details := chunk.details:
            piece.ending, piece.closes = ending_of(details.finish_reason, _ENDINGS), True
            piece.prompt_tokens, piece.output_tokens = details.input_length, details.generated_tokens
        if token := chunk.token:
            piece.tokens = [replace(token.as_token(), top=tuple(other.as_token() for other in chunk.top_tokens or ()))]
            piece.text = "" if token.special or piece.ending == "end_token" else token.text
        return piece

    async def count_prompt(self, outgoing: Outgoing) -> int:
        if outgoing.path == CHAT_PATH:
            return len((await self._fetch(_ChatTokens, "/chat_tokenize", outgoing.body)).tokenize_response.root)
        return len((await self._fetch(_Tokens, "/tokenize", outgoing.body)).root)
