"""llama.cpp's server as an upstream: its own routes for text and infill, and OpenAI's for a chat and for embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from typing_extensions import TypedDict

from trimtab.apis.llamacpp.knobs import COMPLETION
from trimtab.apis.llamacpp.replies import LlamaCppChunk
from trimtab.apis.openai.knobs import CHAT_PATH
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.openai.upstream import ModelList, OpenAI, read_chunk, server_of
from trimtab.apis.reply import token_of
from trimtab.apis.upstream import (
    TRIMTAB,
    Ending,
    UpstreamEvent,
    UpstreamModel,
    broken,
    choose_model,
    ending_of,
    parse,
)
from trimtab.apis.writing import Translation
from trimtab.core.events import Token
from trimtab.core.fingerprint import digest
from trimtab.core.models import ModelInfo
from trimtab.core.request import Chat, Request

_ENDINGS: dict[str, Ending] = {"eos": "end_token", "word": "stop_string", "limit": "length"}


class _SlotSettings(TypedDict, total=False):
    n_ctx: int | None


class _TemplateCapabilities(TypedDict, total=False):
    supports_tools: bool


class _Props(TypedDict, total=False):
    default_generation_settings: _SlotSettings
    total_slots: int | None
    build_info: str | None
    model_path: str | None
    chat_template: str | None
    modalities: dict[str, bool]
    chat_template_caps: _TemplateCapabilities


class LlamaCpp(OpenAI):
    server = "llamacpp"
    health_path = "/health"
    most_stops = 0
    may_refuse = ()
    hints = ()
    may_shift = True
    may_skip_cache = True
    continues_unasked = True

    async def describe(self, model: str | None) -> UpstreamModel:
        props = await self._fetch(_Props, "/props")
        listed = (await self._fetch(ModelList, MODELS_PATH)).get("data") or []
        if len(listed) == 1:  # With a single model, it answers to any name.
            name: str | None = model or listed[0]["id"]
            meta = listed[0].get("meta") or {}
        else:
            name = choose_model(model, [entry["id"] for entry in listed])
            meta = {}
        server = server_of(listed) or self.server
        made_of = [props.get("model_path"), props.get("chat_template"), meta]
        return UpstreamModel(
            name,
            server=server,
            keeps_callers_apart=server == TRIMTAB,
            setup={"upstream_version": props.get("build_info"), "upstream_files": digest(made_of)},
            context=props.get("default_generation_settings", {}).get("n_ctx") or None,
            slots=props.get("total_slots"),
            vocab_size=meta.get("n_vocab"),
            knows_tools=props.get("chat_template_caps", {}).get("supports_tools", True),
            info=ModelInfo(chat_template=props.get("chat_template"), sees=props.get("modalities", {}).get("vision")),
        )

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        chat = request.prompt
        if isinstance(chat, Chat) and chat.tools and chat.tools.only:  # It cannot be told which, so it is shown one.
            shown = tuple(tool for tool in chat.tools.tools if tool["function"]["name"] == chat.tools.only)
            request = replace(request, prompt=replace(chat, tools=replace(chat.tools, tools=shown, only=None)))
        outgoing = self._translated(request, remote)
        if not request.reuse_cache:
            outgoing.body["cache_prompt"] = False
        if outgoing.route == CHAT_PATH:
            outgoing.body.update({"stream_options": {"include_usage": True}, "timings_per_token": True})
        elif markers:
            outgoing.body["preserved_tokens"] = list(markers)
        return outgoing

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        if outgoing.route == CHAT_PATH:
            return read_chunk(payload)
        chunk = parse(LlamaCppChunk, payload)
        piece = UpstreamEvent(chunk.get("content", ""))
        piece.prompt_tokens = chunk.get("tokens_evaluated", 0)
        piece.output_tokens = chunk.get("tokens_predicted", 0)
        if chunk.get("stop"):
            piece.closes = True
            piece.ending = ending_of(chunk.get("stop_type"), _ENDINGS)
            if piece.ending is None:
                raise broken("does not say why it ended")
            cached = (chunk.get("timings") or {}).get("cache_n")
            piece.cached_tokens = None if cached is None else int(cached)
            piece.was_cut = chunk.get("truncated", False) and outgoing.route == COMPLETION.path  # An infill may be.
        elif scored := chunk.get("completion_probabilities"):
            piece.tokens = list(map(token_of, scored))
        elif ids := chunk.get("tokens"):
            piece.tokens = [Token(ids[-1], piece.text.encode())]
        return piece
