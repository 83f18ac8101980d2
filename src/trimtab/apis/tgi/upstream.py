"""TGI as an upstream: its own route for text, and OpenAI's for a chat."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import TypedDict

from trimtab.apis.openai.knobs import CHAT_PATH
from trimtab.apis.openai.upstream import read_chunk
from trimtab.apis.tgi.replies import TgiChunk, TgiToken
from trimtab.apis.upstream import UNSEEN_TEMPLATE, Ending, Upstream, UpstreamEvent, UpstreamModel, ending_of, parse
from trimtab.apis.writing import Translation
from trimtab.core.events import Token
from trimtab.core.request import Request

_ENDINGS: dict[str, Ending] = {"eos_token": "end_token", "stop_sequence": "stop_string", "length": "length"}


class _Info(TypedDict, total=False):
    model_id: str | None
    model_sha: str | None
    version: str | None
    max_total_tokens: int | None
    max_concurrent_requests: int | None


class _ChatTokens(TypedDict, total=False):
    tokenize_response: list[Any]


class TGI(Upstream):
    health_path = "/health"
    continues_unasked = True
    refuses_long_limits = True

    async def describe(self, model: str | None) -> UpstreamModel:
        info = await self._fetch(_Info, "/info")
        return UpstreamModel(
            model or info.get("model_id"),
            context=info.get("max_total_tokens"),
            slots=info.get("max_concurrent_requests"),
            setup={"upstream_version": info.get("version"), "upstream_files": info.get("model_sha")},
            abilities=replace(UNSEEN_TEMPLATE, text_with_calls="before"),
        )

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        outgoing = self._translated(request, remote)
        if outgoing.route == CHAT_PATH:
            outgoing.body["stream_options"] = {"include_usage": True}
        else:
            outgoing.body.setdefault("parameters", {})["details"] = True
        return outgoing

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        if outgoing.route == CHAT_PATH:
            piece = read_chunk(payload)
            # After a tool call no chunk has a finish reason, and only the usage shows that the reply is complete.
            only_usage = piece.output_tokens and not (piece.text or piece.calls or piece.ending)
            return replace(piece, ending="end_token") if only_usage else piece
        chunk = parse(TgiChunk, payload)
        piece = UpstreamEvent()
        if details := chunk.get("details"):
            piece.closes = True
            piece.ending = ending_of(details["finish_reason"], _ENDINGS)
            piece.prompt_tokens = details.get("input_length", 0)
            piece.output_tokens = details.get("generated_tokens", 0)
        if written := chunk.get("token"):
            token = replace(_read_token(written), top=tuple(map(_read_token, chunk.get("top_tokens") or ())))
            piece.tokens = [token]
            piece.text = "" if token.special or piece.ending == "end_token" else written["text"]
        return piece

    async def count_prompt(self, outgoing: Translation) -> int:
        if outgoing.route == CHAT_PATH:
            return len((await self._fetch(_ChatTokens, "/chat_tokenize", outgoing.body)).get("tokenize_response", ()))
        return len(await self._fetch(list, "/tokenize", outgoing.body))


def _read_token(token: TgiToken) -> Token:
    logprob = token.get("logprob")
    special = token.get("special", False)
    return Token(token["id"], token["text"].encode(), special, -math.inf if logprob is None else logprob)
