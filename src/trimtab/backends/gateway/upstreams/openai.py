"""OpenAI's API, and the vLLM and SGLang servers that extend it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from pydantic import BaseModel

from trimtab.apis.openai.targets import CHAT_PATH, COMPLETIONS_PATH
from trimtab.backends.gateway.upstreams.upstream import (
    Ending,
    Frame,
    Number,
    Outgoing,
    Piece,
    Remote,
    Scored,
    Upstream,
    choose_model,
    ending_of,
    parse,
)
from trimtab.core.events import UNKNOWN_ID, Token
from trimtab.core.request import Chat, Request
from trimtab.knobs import Knobs
from trimtab.text.infill.prompt import Infill
from trimtab.text.tool_calls import CallDelta

MODELS_PATH = "/v1/models"
_ENDINGS: dict[str, Ending] = {
    "stop": "end_token",
    "tool_calls": "end_token",
    "eos_token": "end_token",
    "stop_sequence": "stop_string",
    "length": "length",
}
_ADDED_TOKENS = 8  # More than a tokenizer adds to a prompt, with what SGLang keeps in reserve.


class _Function(BaseModel):
    name: str | None = None
    arguments: str | None = None


class _Call(BaseModel):
    index: int = 0
    id: str | None = None
    function: _Function = _Function()


class _Delta(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Logprobs(BaseModel):
    """A chat's are in `content`, and a completion's in the other three."""

    content: list[Scored] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[Number | None] | None = None
    top_logprobs: list[dict[str, Number | None] | None] | None = None

    def as_tokens(self) -> list[Token]:
        def token(text: str, logprob: float | None, others: dict[str, float | None] | None = None) -> Token:
            ranked = sorted((-math.inf if score is None else score, other) for other, score in (others or {}).items())
            top = tuple(token(other, score) for score, other in reversed(ranked))
            return Token(UNKNOWN_ID, text.encode(), logprob=logprob, top=top)

        columns = zip_longest(self.tokens or (), self.token_logprobs or (), self.top_logprobs or ())
        listed = [token(*column) for column in columns if column[0] is not None]
        return listed or [scored.as_token() for scored in self.content or ()]


class _Choice(BaseModel):
    text: str | None = None
    delta: _Delta | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # vLLM's,
    matched_stop: int | str | None = None  # and SGLang's.


class _Details(BaseModel):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(_Details):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Timings(BaseModel):
    """llama.cpp's running counts."""

    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Chunk(Frame):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None


class _Meta(BaseModel):
    n_vocab: int | None = None


class ListedModel(BaseModel):
    id: str
    max_model_len: int | None = None
    parent: str | None = None  # Set for an adapter.
    meta: _Meta | None = None


class Models(Frame):
    data: list[ListedModel] | None = None


def read_chunk(payload: bytes) -> Piece:
    if payload == b"[DONE]":
        return Piece(closes=True)
    chunk, piece = parse(_Chunk, payload), Piece()
    if chunk.choices:
        choice = chunk.choices[0]
        piece.text, piece.ending = choice.text or "", ending_of(choice.finish_reason, _ENDINGS)
        if piece.ending:
            piece.last_id = next((n for n in (choice.stop_reason, choice.matched_stop) if isinstance(n, int)), None)
        if choice.logprobs:
            piece.tokens = choice.logprobs.as_tokens()
        if delta := choice.delta:
            piece.text = delta.content or delta.refusal or ""
            piece.reasoning = delta.reasoning or delta.reasoning_content or ""
            piece.calls = [
                CallDelta(call.index, call.function.arguments or "", call.id, call.function.name)
                for call in delta.tool_calls or ()
            ]
    if usage := chunk.usage:
        piece.prompt_tokens, piece.output_tokens = usage.prompt_tokens or 0, usage.completion_tokens or 0
        piece.cached_tokens = (usage.prompt_tokens_details or usage).cached_tokens or 0
        piece.reasoning_tokens = (usage.completion_tokens_details or usage).reasoning_tokens or 0
    elif timings := chunk.timings:
        piece.prompt_tokens, piece.cached_tokens = timings.cache_n + timings.prompt_n, timings.cache_n
        piece.output_tokens = timings.predicted_n
    return piece


def _most_tokens(prompt: str | Sequence[int] | Infill) -> int:
    """A token is a byte or more."""
    prompt = prompt.prefix + prompt.suffix if isinstance(prompt, Infill) else prompt
    return len(prompt.encode(errors="replace") if isinstance(prompt, str) else prompt) + _ADDED_TOKENS


class OpenAI(Upstream):
    dialect, health_path = "openai", MODELS_PATH
    most_stops = 4  # It bills by a count that comes only at the end, so its stream is better not left.

    async def describe(self, model: str | None) -> Remote:
        listed = (await self._fetch(Models, MODELS_PATH)).data or []
        name = self._choose(model, listed)
        contexts = {entry.id: entry.max_model_len for entry in listed}
        return Remote(name, contexts.get(name or ""))

    def _choose(self, model: str | None, listed: Sequence[ListedModel]) -> str | None:
        """A hosted API answers to more names than it lists."""
        return model or choose_model(None, [entry.id for entry in listed])

    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        prompt = request.prompt
        if not isinstance(prompt, Chat) and remote.context and not request.knobs.max_output_tokens:
            # This route cannot be told "no limit", and may refuse one past the context.
            room = max(remote.context - _most_tokens(prompt), remote.context // 8, request.knobs.min_output_tokens, 1)
            request = replace(request, knobs=Knobs(max_output_tokens=room).over(request.knobs))
        outgoing = self._translated(request, remote, CHAT_PATH if isinstance(prompt, Chat) else COMPLETIONS_PATH)
        outgoing.body["stream_options"] = {"include_usage": True}
        return outgoing

    def read(self, outgoing: Outgoing, payload: bytes) -> Piece:
        return read_chunk(payload)


class VLLM(OpenAI):
    dialect, health_path = "vllm", "/health"
    scores_prompts, refuses_long_limits, most_stops = True, True, 0

    def _choose(self, model: str | None, listed: Sequence[ListedModel]) -> str | None:
        return choose_model(model, [entry.id for entry in listed if model or not entry.parent])

    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        outgoing = super().write(request, remote, markers)
        outgoing.body["stream_options"]["continuous_usage_stats"] = True
        if markers:
            outgoing.body["skip_special_tokens"] = False
        return outgoing


class SGLang(VLLM):
    dialect, health_path = "sglang", MODELS_PATH  # Its /health generates a token.
