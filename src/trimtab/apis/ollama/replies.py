"""Ollama's replies, which are one object or a stream of them a line each: their types, and writing them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Required

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.ollama.context import write_context
from trimtab.apis.reply import (
    Notes,
    Progress,
    Reply,
    ScoredToken,
    Traced,
    arguments_of,
    compact,
    notes,
    scored_token,
    timestamp,
    too_long,
    traces,
)
from trimtab.core.events import Choice, Delta, Result, Start
from trimtab.errors import TrimtabError
from trimtab.text.messages import Message


class OllamaFunction(TypedDict, total=False):
    index: int
    name: Required[str]
    arguments: Json | None


class OllamaCall(TypedDict, total=False):
    id: str | None
    function: Required[OllamaFunction]


class OllamaAnswer(TypedDict, total=False):
    role: str
    content: str
    thinking: str
    tool_calls: list[OllamaCall] | None


class OllamaChunk(TypedDict, total=False):
    """All that a gateway reads of one. A chat's has `message`, and any other `response`."""

    response: str
    message: OllamaAnswer | None
    logprobs: list[ScoredToken] | None
    done: bool
    done_reason: str
    prompt_eval_count: int
    eval_count: int


class OllamaLine(OllamaChunk, Notes, Traced, total=False):
    model: str
    created_at: str
    thinking: str
    context: list[int]
    total_duration: int
    load_duration: int
    prompt_eval_duration: int
    eval_duration: int


def error_shape(error: TrimtabError) -> Json:
    words = "the input length exceeds the context length"
    return {"error": too_long(error, words, words)}


class OllamaReply(Reply):
    """`turns` are the conversation that /api/generate's `context` carries on, where there is one."""

    stream_type = "application/x-ndjson"
    one_choice = True

    def __init__(self, model: str, *, chat: bool, turns: Sequence[Message] = ()) -> None:
        super().__init__()
        self._model = model
        self._chat = chat
        self._turns = turns

    def loaded(self) -> Json:
        """The answer to a request without a prompt, which only asks for the model to be in memory."""
        return {**self._line(Delta(0)), "done": True, "done_reason": "load"}

    def whole(self, results: Sequence[Result]) -> OllamaLine:
        choice = results[0].choices[0]
        return self._last(results[0].start, choice, Delta(0, choice.text, choice.reasoning, tokens=choice.tokens))

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        reported = _reports(progress.start, delta)
        if delta.text or delta.reasoning or reported:
            yield compact(self._line(delta) | reported) + "\n"

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        yield compact(self._last(start, choice, Delta(0))) + "\n"

    def ping(self) -> str:
        return compact(self._line(Delta(0))) + "\n"

    def failed(self, error: Json) -> str:
        return compact(error) + "\n"

    def _line(self, delta: Delta, calls: Sequence[OllamaCall] = ()) -> OllamaLine:
        line: OllamaLine = {"model": self._model, "created_at": timestamp()}
        if self._chat:
            message: OllamaAnswer = {"role": "assistant", "content": delta.text}
            line["message"] = message
            if delta.reasoning:
                message["thinking"] = delta.reasoning
            if calls:
                message["tool_calls"] = list(calls)
        else:
            line["response"] = delta.text
            if delta.reasoning:
                line["thinking"] = delta.reasoning
        line["done"] = False
        return line

    def _last(self, start: Start, choice: Choice, delta: Delta) -> OllamaLine:
        """A call's arguments are an object here, so calls come whole, and one that was cut short cannot come."""
        calls: list[OllamaCall] = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
            for index, call in enumerate(choice.tool_calls)
            if (arguments := arguments_of(call)) is not None
        ]
        noted = notes(start)
        if len(calls) < len(choice.tool_calls):
            noted.setdefault("warnings", []).append("a tool call was left out, since its arguments are incomplete")
        finish = choice.finish
        return {
            **self._line(delta, calls),
            **self._context(choice),
            **_reports(start, delta),
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": _nanoseconds(start.seconds + finish.seconds),
            "load_duration": 0,
            "prompt_eval_count": start.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(start.seconds),
            "eval_count": finish.tokens,
            "eval_duration": _nanoseconds(finish.seconds),
            **noted,
        }

    def _context(self, choice: Choice) -> OllamaLine:
        if self._chat:
            return {}
        answer: Message = {"role": "assistant", "content": choice.text}
        return {"context": write_context([*self._turns, answer]) if self._turns else []}


def _reports(start: Start, delta: Delta) -> OllamaLine:
    reported: OllamaLine = {}
    if start.knobs.logprobs is not None and delta.tokens:
        reported["logprobs"] = list(map(scored_token, delta.tokens))
    return {**reported, **traces(delta.tokens)}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # Clients divide by it.
