"""vLLM as an upstream, with or without Trimtab's plug-in; and what SGLang has in common with it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.knobs import COMPLETIONS_PATH
from trimtab.apis.openai.upstream import ListedModel, OpenAI
from trimtab.apis.reply import compact
from trimtab.apis.upstream import UpstreamModel, choose_model, with_limit
from trimtab.apis.vllm import wire
from trimtab.apis.writing import Translation
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.core.request import Prompt, Request
from trimtab.errors import UpstreamError
from trimtab.knobs import Knobs
from trimtab.knobs.names import ANSWER, REASONING, parse_key

_BUSY = (429, 503)


class _Tokenized(TypedDict, total=False):
    count: int


class SelfHosted(OpenAI):
    """A server of OpenAI's routes that can score and count a prompt."""

    scores_prompts = True
    refuses_long_limits = True
    most_stops = 0
    may_refuse = ()
    hints = ()
    reserved_tokens = 0  # Of the context, which no request may use.

    def _choose(self, model: str | None, listed: Sequence[ListedModel]) -> str | None:
        return choose_model(model, [entry["id"] for entry in listed if model or not entry.get("parent")])

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        outgoing = super().write(request, remote, markers)
        outgoing.body["stream_options"]["continuous_usage_stats"] = True
        if markers:
            outgoing.body["skip_special_tokens"] = False
        return outgoing

    async def filling_context(self, request: Request, remote: UpstreamModel) -> Request:
        """A completion cannot be told "no limit", so its prompt is counted."""
        count = await self._count(request.prompt, remote) if remote.context else None
        if not (count and remote.context):
            return await super().filling_context(request, remote)
        return with_limit(request, max(remote.context - count - self.reserved_tokens, 1))

    async def _count(self, prompt: Prompt, remote: UpstreamModel) -> int | None:
        if not isinstance(prompt, Sequence):
            return None
        if not isinstance(prompt, str):
            return len(prompt)
        with suppress(UpstreamError):  # An estimate will do.
            return (await self._fetch(_Tokenized, "/tokenize", {"model": remote.name, "prompt": prompt})).get("count")
        return None


class VLLM(SelfHosted):
    server = "vllm"
    health_path = "/health"
    embedding_options = ("max_tokens", "cut_side")
    at_best = UpstreamModel(has_plugin=True, stages=(REASONING, ANSWER))

    async def probe(self, remote: UpstreamModel) -> UpstreamModel:
        """The plug-in answers the probe with an error that describes it, and vLLM alone refuses its guard."""
        probe = {"model": remote.name, "prompt": " ", "max_tokens": 1, "vllm_xargs": {wire.PROBE: 1}}
        try:
            await self._fetch_bytes(COMPLETIONS_PATH, probe | {wire.GUARD_FIELD: wire.GUARD_VALUE})
        except UpstreamError as error:
            if error.status in _BUSY:
                raise
            with suppress(ValueError, KeyError, TypeError):
                described, _ = json.JSONDecoder().raw_decode(str(error).partition(wire.GREETING)[2])
                if described["version"] == wire.VERSION:
                    stages = tuple(described["stages"])
                    return replace(remote, has_plugin=True, stages=stages, vocab_size=int(described["vocab_size"]))
        return remote

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        if not remote.has_plugin:
            return super().write(request, remote, markers)
        values = request.knobs.to_dict()
        passed = {key: value for key, value in values.items() if plugin_takes(key)}
        left = Knobs(**{key: value for key, value in values.items() if key not in passed})
        outgoing = super().write(replace(request, knobs=left), remote, markers)
        outgoing.body["vllm_xargs"] = {wire.KNOBS: compact(passed)}
        outgoing.body[wire.GUARD_FIELD] = wire.GUARD_VALUE
        return outgoing

    def write_embedding(self, request: EmbeddingRequest) -> tuple[str, Json]:
        path, body = super().write_embedding(request)
        if request.truncate:
            body["truncate_prompt_tokens"] = request.max_tokens or -1  # That is the model's context.
            if request.cut_side:
                body["truncation_side"] = request.cut_side
        return path, body

    def advice(self, refused: Sequence[str], remote: UpstreamModel) -> str | None:
        if remote.has_plugin or not any(map(plugin_takes, refused)):
            return None
        return f"install Trimtab beside vLLM, and start vLLM with {wire.FLAG}"


def plugin_takes(key: str) -> bool:
    parsed = parse_key(key)
    return parsed is not None and wire.refusal(parsed.knob) is None
