"""Anthropic's API as an upstream, be it Anthropic's own service or another server that speaks it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from typing_extensions import TypedDict

from trimtab.apis.anthropic.knobs import IMITATED, PATH
from trimtab.apis.anthropic.replies import AnthropicEvent, TokenCounts
from trimtab.apis.body import Json
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.openai.upstream import ListedModel, ModelList, info_of, server_of
from trimtab.apis.upstream import (
    HOSTED_NAME,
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
from trimtab.core.request import Chat, Request
from trimtab.text.tools import CallDelta

_ENDINGS: dict[str, Ending] = {
    "end_turn": "end_token",
    "tool_use": "end_token",
    "stop_sequence": "stop_string",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_COUNTED_FIELDS = ("model", "messages", "system", "tools", "tool_choice", "thinking")


class _Count(TypedDict, total=False):
    input_tokens: int


class Anthropic(Upstream):
    health_path = MODELS_PATH
    continues_unasked = True
    may_refuse = ("temperature", "top_p", "top_k")
    hints = ("thinking", "output_config.effort")
    most_stops = 4  # Its count of the output comes only at the end, so its stream is better not left.
    at_best = UpstreamModel(server=TRIMTAB)
    key_header = "X-Api-Key"
    headers = (("Anthropic-Version", "2023-06-01"),)

    async def describe(self, model: str | None) -> UpstreamModel:
        """It answers to more names than it lists."""
        listed = (await self._fetch(ModelList, MODELS_PATH)).get("data") or []
        name = model or choose_model(None, [entry["id"] for entry in listed])
        entry = next((entry for entry in listed if entry["id"] == name), None)
        server = server_of(listed)
        if name and not (entry or server):
            entry = await self._fetch(ListedModel, f"{MODELS_PATH}/{quote(name, safe='')}")
        known: Mapping[str, Any] = entry or {}
        context = known.get("max_input_tokens") or known.get("max_model_len")
        remote = UpstreamModel(name, context, most_output=known.get("max_tokens"), server=server)
        remote = replace(remote, info=info_of(name, listed))
        if server:
            return replace(remote, keeps_callers_apart=server in (TRIMTAB, "vllm"))
        return replace(remote, tool_name=HOSTED_NAME, call_id=HOSTED_NAME)

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        """It needs a length limit, so where none is asked for it gets the highest that it takes."""
        highest = remote.most_output or (remote.context if remote.server == TRIMTAB else None)
        request = with_limit(request, request.knobs.max_output_tokens or highest)
        if request.knobs.stop and not _may_match_stops(request, remote):
            request = replace(request, knobs=request.knobs.replace(stop=None))
        return self._translated(request, remote, IMITATED if remote.server else None)

    def caller_fields(self, caller: Caller, remote: UpstreamModel, route: str | None) -> Json:
        if remote.server:
            return super().caller_fields(caller, remote, route)
        return {"metadata": {"user_id": pseudonym(caller)}}

    def unsent_ending(self, chat: Chat, remote: UpstreamModel) -> str:
        text = chat.messages[-1]["content"]
        return "" if remote.server else text.removeprefix(text.rstrip())

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        event = parse(AnthropicEvent, payload)
        delta = event.get("delta", {})
        block = event.get("content_block", {})
        piece = UpstreamEvent(
            delta.get("text", ""), delta.get("thinking", ""), closes=event.get("type") == "message_stop"
        )
        piece.text += delta.get("stop_sequence") or ""  # So that the gateway matches it too, and can name it.
        piece.ending = ending_of(delta.get("stop_reason"), _ENDINGS)
        if block.get("type") == "tool_use":
            piece.calls = [CallDelta(event.get("index", 0), "", block.get("id"), block.get("name"))]
        elif arguments := delta.get("partial_json"):
            piece.calls = [CallDelta(event.get("index", 0), arguments)]
        if opening := event.get("message", {}).get("usage"):  # Its count of the output is only a placeholder.
            _count_prompt(piece, opening)
        elif closing := event.get("usage"):
            _count_prompt(piece, closing)
            piece.output_tokens = closing.get("output_tokens") or 0
        return piece

    async def count_prompt(self, outgoing: Translation) -> int:
        body = {key: outgoing.body[key] for key in _COUNTED_FIELDS if key in outgoing.body}
        return (await self._fetch(_Count, f"{PATH}/count_tokens", body)).get("input_tokens", 0)


def _may_match_stops(request: Request, remote: UpstreamModel) -> bool:
    """The gateway does so in any case. Only Trimtab is known never to end reasoning at one."""
    if remote.server:
        return remote.server == TRIMTAB
    may_think = request.knobs.reasoning_budget_tokens or (isinstance(request.prompt, Chat) and request.prompt.variables)
    return not may_think and not any(map(str.isspace, request.knobs.stop))


def _count_prompt(piece: UpstreamEvent, usage: TokenCounts) -> None:
    piece.cached_tokens = usage.get("cache_read_input_tokens")
    fresh = (usage.get("input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
    piece.prompt_tokens = fresh + (piece.cached_tokens or 0)
