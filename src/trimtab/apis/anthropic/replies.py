"""Anthropic's replies: their types, and writing them. A stream opens, extends and closes one block after another."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.reply import (
    Notes,
    Progress,
    Reply,
    ScoredToken,
    Traced,
    arguments_of,
    late_warnings,
    notes,
    scored_token,
    server_event,
    too_long,
    traces,
)
from trimtab.core.events import Choice, Delta, Result, Start
from trimtab.errors import TrimtabError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_SIGNATURE = "unsigned"  # Some clients send a thinking block back only if it has one.


class ContentBlock(TypedDict, total=False):
    type: str
    text: str
    thinking: str
    signature: str | None
    id: str
    name: str
    input: Json


class Stopped(TypedDict, total=False):
    stop_reason: str | None
    stop_sequence: str | None


class BlockDelta(Stopped, total=False):
    type: str
    text: str
    thinking: str
    signature: str | None
    partial_json: str


class TokenCounts(TypedDict, total=False):
    """The prompt's tokens are the sum of the first three."""

    input_tokens: int | None
    cache_creation_input_tokens: int | None
    cache_read_input_tokens: int | None
    output_tokens: int | None


class Counted(TypedDict, total=False):
    usage: TokenCounts | None


class Reports(Traced, total=False):
    logprobs: list[ScoredToken]


class AnthropicMessage(Stopped, Counted, Notes, Reports, total=False):
    id: str
    type: str
    role: str
    model: str
    content: list[ContentBlock]


class AnthropicEvent(Counted, total=False):
    type: str
    message: Counted
    index: int
    content_block: ContentBlock
    delta: BlockDelta


def error_shape(error: TrimtabError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = too_long(error, "prompt is too long: {tokens} tokens > {context} maximum", "prompt is too long")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageReply(Reply):
    one_choice = True

    def __init__(self, model: str) -> None:
        super().__init__()
        self.id = f"msg_{secrets.token_hex(12)}"
        self._head: AnthropicMessage = {"id": self.id, "type": "message", "role": "assistant", "model": model}
        self._blocks: list[str | int] = []  # Each block so far: its type, or a call's index. The last is open.

    def whole(self, results: Sequence[Result]) -> AnthropicMessage:
        start = results[0].start
        choice = results[0].choices[0]
        content: list[ContentBlock] = []
        if choice.reasoning:
            content.append({"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE})
        if choice.text or not (content or choice.tool_calls):
            content.append({"type": "text", "text": choice.text})
        for call in choice.tool_calls:  # One that was cut short comes empty, and the stop reason says why.
            content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call) or {}})
        return {
            **self._head,
            "content": content,
            **_stopped(start, choice),
            "usage": _usage(start, choice.finish.tokens),
            **notes(start),
            **_reports(start, choice),
        }

    def opening(self, numbers: range, start: Start) -> Iterator[str]:
        unfinished: AnthropicMessage = {"content": [], "stop_reason": None, "stop_sequence": None}
        message: AnthropicMessage = {**self._head, **unfinished, "usage": _usage(start, 0), **notes(start)}
        yield _event({"type": "message_start", "message": message})

    def ping(self) -> str:
        return server_event({"type": "ping"}, "ping")

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        if delta.reasoning:
            yield from self._open("thinking", {"type": "thinking", "thinking": "", "signature": ""})
            yield self._extend("thinking", {"type": "thinking_delta", "thinking": delta.reasoning})
        if delta.text:
            yield from self._open("text", {"type": "text", "text": ""})
            yield self._extend("text", {"type": "text_delta", "text": delta.text})
        for piece in delta.calls:
            if piece.id is not None and piece.name is not None:
                yield from self._open(
                    piece.index, {"type": "tool_use", "id": piece.id, "name": piece.name, "input": {}}
                )
            if piece.arguments:
                yield self._extend(piece.index, {"type": "input_json_delta", "partial_json": piece.arguments})

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        if not self._blocks:
            yield from self._open("text", {"type": "text", "text": ""})
        yield from self._close()
        stopped = _stopped(start, choice)
        delta: BlockDelta = {"stop_reason": stopped["stop_reason"], "stop_sequence": stopped["stop_sequence"]}
        last: AnthropicEvent = {"type": "message_delta", "delta": delta, "usage": _usage(start, choice.finish.tokens)}
        noted = {"warnings": warnings} if (warnings := late_warnings(start)) else {}
        yield server_event({**last, **_reports(start, choice), **noted}, last["type"])
        yield _event({"type": "message_stop"})

    def failed(self, error: Json) -> str:
        return server_event(error, "error")

    def _open(self, key: str | int, block: ContentBlock) -> Iterator[str]:
        """Unless it is the block that is open."""
        if self._blocks[-1:] != [key]:
            yield from self._close()
            self._blocks.append(key)
            yield _event({"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block})

    def _extend(self, key: str | int, delta: BlockDelta) -> str:
        index = len(self._blocks) - 1
        if self._blocks[index] != key:  # An upstream may go back to an earlier call.
            index = self._blocks.index(key)
        return _event({"type": "content_block_delta", "index": index, "delta": delta})

    def _close(self) -> Iterator[str]:
        if not self._blocks:
            return
        if self._blocks[-1] == "thinking":
            yield self._extend("thinking", {"type": "signature_delta", "signature": _SIGNATURE})
        yield _event({"type": "content_block_stop", "index": len(self._blocks) - 1})


def _event(event: AnthropicEvent) -> str:
    return server_event(event, event["type"])


def _stopped(start: Start, choice: Choice) -> Stopped:
    finish = choice.finish
    if finish.reason == "tool_calls":
        reason = "tool_use"
    elif finish.reason == "stop":
        reason = "end_turn" if finish.stop is None else "stop_sequence"
    elif finish.cause == "length" and 0 < finish.tokens < (start.knobs.max_output_tokens or 0):
        reason = "model_context_window_exceeded"
    else:
        reason = "max_tokens"
    return {"stop_reason": reason, "stop_sequence": finish.stop}


def _usage(start: Start, output_tokens: int) -> TokenCounts:
    return {
        "input_tokens": start.prompt_tokens - start.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": start.cached_tokens,
        "output_tokens": output_tokens,
    }


def _reports(start: Start, choice: Choice) -> Reports:
    reports: Reports = {}
    if start.knobs.logprobs is not None:
        reports["logprobs"] = list(map(scored_token, choice.tokens))
    return {**reports, **traces(choice.tokens)}
