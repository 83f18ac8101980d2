"""Anthropic's API as an upstream, be it Anthropic's own service or another server that speaks it."""

from __future__ import annotations

from collections.abc import Sequence

from typing_extensions import TypedDict

from trimtab.apis.anthropic.knobs import PATH
from trimtab.apis.anthropic.replies import AnthropicEvent, TokenCounts
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.openai.upstream import ModelList
from trimtab.apis.upstream import Ending, Upstream, UpstreamEvent, UpstreamModel, choose_model, ending_of, parse
from trimtab.apis.writing import Translation
from trimtab.core.request import Request
from trimtab.text.tool_calls import CallDelta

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
    key_header = "X-Api-Key"
    headers = (("Anthropic-Version", "2023-06-01"),)

    async def describe(self, model: str | None) -> UpstreamModel:
        """It answers to more names than it lists."""
        listed = (await self._fetch(ModelList, MODELS_PATH)).get("data") or []
        name = model or choose_model(None, [entry["id"] for entry in listed])
        contexts = {entry["id"]: entry.get("max_input_tokens") for entry in listed}
        return UpstreamModel(name, contexts.get(name or ""))

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        return self._translated(request, remote)

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        event = parse(AnthropicEvent, payload)
        delta = event.get("delta", {})
        block = event.get("content_block", {})
        piece = UpstreamEvent(
            delta.get("text", ""), delta.get("thinking", ""), closes=event.get("type") == "message_stop"
        )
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


def _count_prompt(piece: UpstreamEvent, usage: TokenCounts) -> None:
    piece.cached_tokens = usage.get("cache_read_input_tokens") or 0
    fresh = (usage.get("input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
    piece.prompt_tokens = fresh + piece.cached_tokens
