"""llama.cpp's server: its own routes for text and infill, and OpenAI's for a chat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from trimtab.apis.openai.targets import CHAT_PATH
from trimtab.backends.gateway.failures import broken
from trimtab.backends.gateway.upstreams.openai import MODELS_PATH, Models, read_chunk
from trimtab.backends.gateway.upstreams.upstream import (
    Ending,
    Frame,
    Outgoing,
    Piece,
    Remote,
    Scored,
    Upstream,
    choose_model,
    ending_of,
    parse,
)
from trimtab.core.events import Token
from trimtab.core.request import Chat, Request
from trimtab.engines.protocol import ModelInfo

_ENDINGS: dict[str, Ending] = {"eos": "end_token", "word": "stop_string", "limit": "length"}


class _Settings(BaseModel):
    n_ctx: int | None = None


class _Abilities(BaseModel):
    supports_tools: bool = True


class _Props(Frame):
    default_generation_settings: _Settings = _Settings()
    total_slots: int | None = None
    chat_template: str | None = None
    chat_template_caps: _Abilities = _Abilities()


class _Timings(BaseModel):
    cache_n: int = 0


class _Chunk(Frame):
    content: str = ""
    tokens: list[int] | None = None
    completion_probabilities: list[Scored] | None = None
    stop: bool = False
    stop_type: str | None = None
    tokens_evaluated: int = 0
    tokens_predicted: int = 0
    timings: _Timings | None = None


class LlamaCpp(Upstream):
    dialect, health_path = "llamacpp", "/health"
    continues_unasked = True

    async def describe(self, model: str | None) -> Remote:
        props, listed = await self._fetch(_Props, "/props"), (await self._fetch(Models, MODELS_PATH)).data or []
        # With a single model, it answers to any name.
        name = model if model and len(listed) == 1 else choose_model(model, [entry.id for entry in listed])
        return Remote(
            name,
            props.default_generation_settings.n_ctx or None,
            props.total_slots,
            listed[0].meta.n_vocab if len(listed) == 1 and listed[0].meta else None,
            props.chat_template_caps.supports_tools,
            ModelInfo(chat_template=props.chat_template),
        )

    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        chat = request.prompt
        if isinstance(chat, Chat) and chat.tools and chat.tools.only:  # It cannot be told which, so it is shown one.
            shown = tuple(tool for tool in chat.tools.tools if tool["function"]["name"] == chat.tools.only)
            request = replace(request, prompt=replace(chat, tools=replace(chat.tools, tools=shown, only=None)))
        outgoing = self._translated(request, remote)
        if not request.reuse_cache:
            outgoing.body["cache_prompt"] = False
        if outgoing.path == CHAT_PATH:
            outgoing.body |= {"stream_options": {"include_usage": True}, "timings_per_token": True}
        elif markers:
            outgoing.body["preserved_tokens"] = list(markers)
        return outgoing

    def read(self, outgoing: Outgoing, payload: bytes) -> Piece:
        if outgoing.path == CHAT_PATH:
            return read_chunk(payload)
        chunk = parse(_Chunk, payload)
        piece = Piece(chunk.content, prompt_tokens=chunk.tokens_evaluated, output_tokens=chunk.tokens_predicted)
        if chunk.stop:
            if not chunk.stop_type:
                raise broken("does not say why it ended")
            piece.ending, piece.closes = ending_of(chunk.stop_type, _ENDINGS), True
            piece.cached_tokens = chunk.timings.cache_n if chunk.timings else 0
        elif chunk.completion_probabilities:
            piece.tokens = [scored.as_token() for scored in chunk.completion_probabilities]
        elif chunk.tokens:
            piece.tokens = [Token(chunk.tokens[-1], chunk.content.encode())]
        return piece
