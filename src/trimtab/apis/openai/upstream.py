"""OpenAI's API as an upstream. The servers that imitate it read their streams with `read_chunk` too."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import ClassVar, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.embeddings import EMBEDDINGS_PATH, EmbeddingList
from trimtab.apis.openai.knobs import CHAT, CHAT_PATH, COMPLETIONS_PATH, IMITATED_CHAT
from trimtab.apis.openai.replies import CallPiece, ChoiceLogprobs, NotedChunk, ReplyChoice
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.reply import token_of
from trimtab.apis.upstream import (
    HOSTED_NAME,
    OLLAMA,
    TRIMTAB,
    Ending,
    Upstream,
    UpstreamEvent,
    UpstreamModel,
    choose_model,
    ending_of,
    parse,
    pseudonym,
    with_limit,
)
from trimtab.apis.writing import Translation
from trimtab.core.callers import Caller
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.core.events import UNKNOWN_ID, Token
from trimtab.core.models import ModelInfo
from trimtab.core.request import Chat, Request
from trimtab.text.infill.prompt import Infill
from trimtab.text.tools import CallDelta

_ENDINGS: dict[str, Ending] = {
    "stop": "end_token",
    "tool_calls": "end_token",
    "eos_token": "end_token",
    "stop_sequence": "stop_string",
    "length": "length",
}
_SALTED = (TRIMTAB, "vllm", "sglang")
_IMITATORS = (*_SALTED, "llamacpp", OLLAMA)
_ADDED_TOKENS = 8  # More than a tokenizer adds to a prompt, with what SGLang keeps in reserve.


class _ModelMeta(TypedDict, total=False):
    n_vocab: int | None
    n_params: int | None
    size: int | None


class _Architecture(TypedDict, total=False):
    input_modalities: list[str]


class ListedModel(TypedDict, total=False):
    id: Required[str]
    max_model_len: int | None
    max_input_tokens: int | None  # Anthropic's name for that.
    max_tokens: int | None  # Anthropic's, of output.
    owned_by: str | None
    parent: str | None  # Set for an adapter.
    meta: _ModelMeta | None
    architecture: _Architecture | str | None


class ModelList(TypedDict, total=False):
    data: list[ListedModel] | None


class OpenAI(Upstream):
    health_path = MODELS_PATH
    server: ClassVar[str] = ""  # Unless the list of models names another.
    most_stops = 4  # It bills by a count that comes only at the end, so its stream is better not left.
    may_refuse: ClassVar[tuple[str, ...]] = (
        *("seed", "stop", "temperature", "top_p"),
        *("stream_options", "prompt_cache_key", "safety_identifier", "user"),
    )
    hints: ClassVar[tuple[str, ...]] = ("prediction", "parallel_tool_calls", "reasoning_effort")

    async def describe(self, model: str | None) -> UpstreamModel:
        listed = (await self._fetch(ModelList, MODELS_PATH)).get("data") or []
        name = self._choose(model, listed)
        contexts = {entry["id"]: entry.get("max_model_len") for entry in listed}
        server = server_of(listed) or self.server
        remote = UpstreamModel(name, contexts.get(name or ""), server=server, info=info_of(name, listed))
        if server:
            return replace(remote, keeps_callers_apart=server in _SALTED, fits_chats=server == TRIMTAB)
        return replace(
            remote, takes_reasoning=False, takes_result_names=False, tool_name=HOSTED_NAME, call_id="(?s:.{1,40})"
        )

    def caller_fields(self, caller: Caller, remote: UpstreamModel, route: str | None) -> Json:
        """OpenAI's only steer a request to a cache."""
        if remote.server:
            return super().caller_fields(caller, remote, route)
        names = ("prompt_cache_key", "safety_identifier") if route == CHAT_PATH else ("user",)
        return dict.fromkeys(names, pseudonym(caller))

    def _choose(self, model: str | None, listed: Sequence[ListedModel]) -> str | None:
        """A hosted API answers to more names than it lists."""
        return model or choose_model(None, [entry["id"] for entry in listed])

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        prompt = request.prompt
        if isinstance(prompt, Sequence | Infill) and remote.context and not request.knobs.max_output_tokens:
            # This route cannot be told "no limit", and may refuse one past the context.
            request = with_limit(request, max(remote.context - _most_tokens(prompt), remote.context // 8, 1))
        target = self._api.target(CHAT_PATH if isinstance(prompt, Chat) else COMPLETIONS_PATH)
        outgoing = self._translated(request, remote, IMITATED_CHAT if target is CHAT and remote.server else target)
        if remote.knows_only_max_tokens and "max_completion_tokens" in outgoing.body:
            outgoing.body["max_tokens"] = outgoing.body.pop("max_completion_tokens")
        outgoing.body["stream_options"] = {"include_usage": True}
        return outgoing

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        return read_chunk(payload, with_fingerprint=True)

    def write_embedding(self, request: EmbeddingRequest) -> tuple[str, Json]:
        return EMBEDDINGS_PATH, {"input": list(request.texts), "encoding_format": "base64"}

    def read_embedding(self, payload: bytes) -> tuple[Sequence[list[float] | str], int]:
        reply = parse(EmbeddingList, payload)
        entries = sorted(reply.get("data", ()), key=lambda entry: entry["index"])
        return [entry["embedding"] for entry in entries], (reply.get("usage") or {}).get("prompt_tokens", 0)


def server_of(listed: Sequence[ListedModel]) -> str:
    owners = [entry.get("owned_by") for entry in listed]
    return next((server for server in _IMITATORS if server in owners), "")


def info_of(name: str | None, listed: Sequence[ListedModel]) -> ModelInfo:
    """Few lists say whether a model sees."""
    architecture = next((entry.get("architecture") for entry in listed if entry["id"] == name), None)
    modalities = architecture.get("input_modalities") if isinstance(architecture, dict) else None
    return ModelInfo(sees="image" in modalities if modalities else None)


def _most_tokens(prompt: str | Sequence[int] | Infill) -> int:
    """A token is a byte or more."""
    prompt = prompt.prefix + prompt.suffix if isinstance(prompt, Infill) else prompt
    return len(prompt.encode(errors="replace") if isinstance(prompt, str) else prompt) + _ADDED_TOKENS


def read_chunk(payload: bytes, *, with_fingerprint: bool = False) -> UpstreamEvent:
    """A server with routes of its own gives a fingerprint on only some, and would seem to change between them."""
    if payload == b"[DONE]":
        return UpstreamEvent(closes=True)
    chunk = parse(NotedChunk, payload)
    choices = chunk.get("choices")
    piece = _read_choice(choices[0]) if choices else UpstreamEvent()
    if with_fingerprint:
        piece.fingerprint = chunk.get("system_fingerprint") or ""
    piece.template_date = chunk.get("template_date")
    if usage := chunk.get("usage"):
        piece.prompt_tokens = usage.get("prompt_tokens") or 0
        piece.output_tokens = usage.get("completion_tokens") or 0
        piece.cached_tokens = (usage.get("prompt_tokens_details") or usage).get("cached_tokens")
        piece.reasoning_tokens = (usage.get("completion_tokens_details") or usage).get("reasoning_tokens") or 0
    elif counts := chunk.get("timings"):
        piece.cached_tokens = counts.get("cache_n")
        piece.prompt_tokens = counts.get("cache_n", 0) + counts.get("prompt_n", 0)
        piece.output_tokens = counts.get("predicted_n", 0)
    return piece


def _read_choice(choice: ReplyChoice) -> UpstreamEvent:
    piece = UpstreamEvent(choice.get("text") or "", ending=ending_of(choice.get("finish_reason"), _ENDINGS))
    if piece.ending:
        causes = (choice.get("stop_reason"), choice.get("matched_stop"))
        piece.last_id = next((cause for cause in causes if isinstance(cause, int)), None)
    if logprobs := choice.get("logprobs"):
        piece.tokens = read_logprobs(logprobs)
    if delta := choice.get("delta"):
        piece.text = delta.get("content") or delta.get("refusal") or ""
        piece.reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        piece.calls = list(map(_read_call, delta.get("tool_calls") or ()))
    return piece


def _read_call(call: CallPiece) -> CallDelta:
    function = call.get("function", {})
    return CallDelta(call.get("index", 0), function.get("arguments") or "", call.get("id"), function.get("name"))


def read_logprobs(logprobs: ChoiceLogprobs) -> list[Token]:
    """A chat has an object for each token, and a completion has parallel lists."""

    def token(text: str, logprob: float | None, others: Mapping[str, float | None] | None = None) -> Token:
        ranked = sorted((-math.inf if score is None else score, other) for other, score in (others or {}).items())
        top = tuple(token(other, score) for score, other in reversed(ranked))
        return Token(UNKNOWN_ID, text.encode(), logprob=logprob, top=top)

    columns = zip_longest(
        logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), logprobs.get("top_logprobs") or ()
    )
    listed = [token(*column) for column in columns if column[0] is not None]
    return listed or list(map(token_of, logprobs.get("content") or ()))
