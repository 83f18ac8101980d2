"""The reply of OpenAI's Responses API: a list of items, each of which a stream opens, extends and closes."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, cast

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.responses.tools import Origin, custom_input
from trimtab.apis.reply import Notes, Progress, Reply, ScoredToken, Traced, notes, scored_token, server_event, traces
from trimtab.core.events import Choice, Delta, Result, Start, Token

# The request's fields that a response repeats, and what it says where one is absent.
_REPEATED: Json = {
    "instructions": None,
    "previous_response_id": None,
    "metadata": {},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
}
# For each type of item: its id's prefix, and the name under which its text streams.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseObject(Notes, Traced, total=False):
    """It also repeats some of the request's fields. Its items are those that a later request may send as input."""

    id: str
    object: str
    created_at: int
    model: str
    store: bool
    error: None
    temperature: float
    top_p: float
    max_output_tokens: int | None
    status: str
    incomplete_details: dict[str, str] | None
    output: list[Json]
    usage: ResponseUsage


@dataclass
class _Item:
    kind: str
    index: int
    call: Json = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[ScoredToken] = field(default_factory=list)

    def __post_init__(self) -> None:
        prefix, self.streams_as = _KINDS[self.kind]
        self.id = f"{prefix}_{secrets.token_hex(12)}"
        self.place: Json = {"item_id": self.id, "output_index": self.index}
        if not self.call:
            self.place["content_index"] = 0

    @property
    def is_custom(self) -> bool:
        return self.kind == "custom_tool_call"

    def part(self) -> Json:
        part: Json = {"type": self.streams_as, "text": "".join(self.pieces)}
        if self.kind == "message":
            part |= {"annotations": [], "logprobs": self.logprobs}
        return part

    def payload(self) -> Json:
        """A call's: its arguments, or for a custom tool the text that they hold."""
        arguments = "".join(self.pieces)
        return {"input": custom_input(arguments)} if self.is_custom else {"arguments": arguments}

    def json(self, status: str) -> Json:
        head = {"id": self.id, "type": self.kind, "status": status}
        if self.call:
            return head | self.call | self.payload()
        content = [] if status == "in_progress" else [self.part()]
        own: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | own | {"content": content}


class ResponseReply(Reply):
    """`origins` are the tools, by the names that the model calls. `keep` stores a response, and says if it could."""

    one_choice = True

    def __init__(
        self,
        model: str,
        asked: Mapping[str, Any],
        origins: Mapping[str, Origin],
        keep: Callable[[ResponseObject], bool] | None,
    ) -> None:
        super().__init__()
        self.id = f"resp_{secrets.token_hex(12)}"
        self._origins = origins
        self._keep = keep
        repeated = {key: absent if asked.get(key) is None else asked[key] for key, absent in _REPEATED.items()}
        self._head: ResponseObject = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "store": keep is not None,
            "error": None,
            **cast(ResponseObject, repeated),
        }
        self._items: dict[str | int, _Item] = {}  # Calls go by their index, and the others by their kind.
        self._sequence = count()
        self._unreported: list[Token] = []  # Tokens without text of the message's go out with its next piece.

    def whole(self, results: Sequence[Result]) -> ResponseObject:
        start = results[0].start
        choice = results[0].choices[0]
        if choice.reasoning:
            self._add("reasoning").pieces.append(choice.reasoning)
        if choice.text or not choice.tool_calls:
            message = self._add("message")
            message.pieces.append(choice.text)
            message.logprobs += _logprobs(start, choice.tokens)
        for index, call in enumerate(choice.tool_calls):
            self._add(index, call_id=call.id, name=call.name).pieces.append(call.arguments)
        return self._finished(start, choice)

    def opening(self, numbers: range, start: Start) -> Iterator[str]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response(start, "in_progress", []))

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        if delta.reasoning:
            yield from self._extend("reasoning", delta.reasoning)
        self._unreported += delta.tokens
        if delta.text:
            yield from self._extend("message", delta.text, **self._reports(progress.start))
        for piece in delta.calls:
            if piece.index not in self._items:
                yield from self._open(piece.index, call_id=piece.id, name=piece.name)
            if piece.arguments:
                yield from self._extend(piece.index, piece.arguments)

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        if "message" not in self._items and not choice.tool_calls:
            yield from self._open("message")
        if "message" in self._items:
            if any((reports := self._reports(start)).values()):
                yield from self._extend("message", "", **reports)
            self._items["message"].logprobs += _logprobs(start, choice.tokens)
        response = self._finished(start, choice)
        for item, done in zip(self._items.values(), response["output"], strict=True):
            if item.is_custom:  # Its text is known only once its arguments are whole.
                yield self._event(f"{item.streams_as}.delta", **item.place, delta=done["input"])
            if item.call:
                yield self._event(f"{item.streams_as}.done", **item.place, name=done["name"], **item.payload())
            else:
                [part] = done["content"]
                yield self._event(f"{item.streams_as}.done", **item.place, text=part["text"], logprobs=item.logprobs)
                yield self._event("content_part.done", **item.place, part=part)
            yield self._event("output_item.done", output_index=item.index, item=done)
        yield self._event(response["status"], response=response)

    def failed(self, error: Json) -> str:
        """With `error` nested as well, which is what makes the official client raise."""
        return server_event(
            {**error["error"], "type": "error", "sequence_number": next(self._sequence), **error}, "error"
        )

    def _reports(self, start: Start) -> Json:
        tokens = self._unreported
        self._unreported = []
        return {"logprobs": _logprobs(start, tokens), **traces(tokens)}

    def _add(self, key: str | int, **call: Any) -> _Item:
        kind = str(key)
        if call:
            origin = self._origins.get(call["name"], Origin(call["name"]))
            kind = "custom_tool_call" if origin.is_custom else "function_call"
            call["name"] = origin.name
            if origin.namespace:
                call["namespace"] = origin.namespace
        self._items[key] = _Item(kind, len(self._items), call)
        return self._items[key]

    def _open(self, key: str | int, **call: object) -> Iterator[str]:
        item = self._add(key, **call)
        yield self._event("output_item.added", output_index=item.index, item=item.json("in_progress"))
        if not item.call:
            yield self._event("content_part.added", **item.place, part=item.part())

    def _extend(self, key: str | int, text: str, **more: object) -> Iterator[str]:
        if key not in self._items:
            yield from self._open(key)
        item = self._items[key]
        item.pieces.append(text)
        if not item.is_custom:
            yield self._event(f"{item.streams_as}.delta", **item.place, delta=text, **more)

    def _event(self, name: str, /, **fields: object) -> str:
        kind = f"response.{name}"
        return server_event({"type": kind, "sequence_number": next(self._sequence), **fields}, kind)

    def _response(self, start: Start, status: str, output: list[Json]) -> ResponseObject:
        return {
            **self._head,
            "temperature": start.knobs.temperature,
            "top_p": start.knobs.top_p,
            "max_output_tokens": start.knobs.max_output_tokens,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": output,
            **notes(start),
        }

    def _finished(self, start: Start, choice: Choice) -> ResponseObject:
        finish = choice.finish
        status = "incomplete" if finish.reason == "length" else "completed"
        *earlier, last = self._items.values()
        usage: ResponseUsage = {
            "input_tokens": start.prompt_tokens,
            "input_tokens_details": {"cached_tokens": start.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": start.prompt_tokens + finish.tokens,
        }
        output = [*(item.json("completed") for item in earlier), last.json(status)]
        response = self._response(start, status, output) | {"usage": usage}
        if self._keep and not self._keep(response):
            response["store"] = False
            response.setdefault("warnings", []).append("the conversation is too large to store (--limit-stored-bytes)")
        return {**response, **traces(choice.tokens)}


def _logprobs(start: Start, tokens: Sequence[Token]) -> list[ScoredToken]:
    return [] if start.knobs.logprobs is None else list(map(scored_token, tokens))
