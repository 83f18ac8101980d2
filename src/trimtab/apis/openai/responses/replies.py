"""The reply of OpenAI's Responses API: a list of items, each of which a stream opens, extends and closes."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self, cast

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.custom_tools import custom_input
from trimtab.apis.openai.responses.builtin_tools import BUILTIN_TOOLS
from trimtab.apis.openai.responses.tools import Origin
from trimtab.apis.reply import (
    Notes,
    Progress,
    Reply,
    ScoredToken,
    Traced,
    arguments_of,
    notes,
    scored_token,
    server_event,
    traces,
)
from trimtab.core.events import Choice, Delta, Result, Start, Token, ToolCall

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
    **{f"{name}_call": ("tc", "") for name in BUILTIN_TOOLS},  # These come whole.
}
_CUT_SHORT = "a tool call was left out, since its arguments are incomplete"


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
    error: Json | None
    temperature: float
    top_p: float
    max_output_tokens: int | None
    status: str
    incomplete_details: dict[str, str] | None
    output: list[Json]
    usage: ResponseUsage | None  # None if a gateway's upstream gave no count.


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
        if not self.streams_as:
            return head | self.call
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
        self._is_created = False
        self._holds_calls = False  # From the first that must come whole, so that they keep their order.
        self._unreported: list[Token] = []  # Tokens without text of the message's go out with its next piece.

    def whole(self, results: Sequence[Result]) -> ResponseObject:
        start = results[0].start
        choice = results[0].choices[0]
        if choice.reasoning:
            self._add("reasoning").pieces.append(choice.reasoning)
        calls = self._returnable(choice)
        if choice.text or not calls:
            message = self._add("message")
            message.pieces.append(choice.text)
            message.logprobs += _logprobs(start, choice.tokens)
        for index, call in calls.items():
            self._add_call(index, call).pieces.append(call.arguments)
        return self._finished(start, choice)

    def opening(self, numbers: range, start: Start) -> Iterator[str]:
        yield self._progress_of(self._response(start, "in_progress", []))

    def ping(self) -> str:
        """An event, since Codex's timer does not count a comment."""
        output = [item.json("in_progress") for item in self._items.values()]
        return self._progress_of({**self._head, "status": "in_progress", "output": output})

    def follow(self, earlier: Self) -> None:
        super().follow(earlier)
        self._head, self._sequence, self._is_created = earlier._head, earlier._sequence, earlier._is_created

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        if delta.reasoning:
            yield from self._extend("reasoning", delta.reasoning)
        self._unreported += delta.tokens
        if delta.text:
            yield from self._extend("message", delta.text, **self._reports(progress.start))
        for piece in delta.calls:
            if piece.index not in self._items and piece.id is not None and piece.name is not None:
                self._holds_calls |= self._origin(piece.name).kind in BUILTIN_TOOLS
                if not self._holds_calls:
                    yield from self._announce(self._add_call(piece.index, ToolCall(piece.id, piece.name, "")))
            if piece.arguments and piece.index in self._items:
                yield from self._extend(piece.index, piece.arguments)

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        calls = self._returnable(choice)
        for index, call in calls.items():
            if index not in self._items:
                yield from self._announce(self._add_call(index, call))
                yield from self._extend(index, call.arguments)
        if "message" not in self._items and not calls:
            yield from self._announce(self._add("message"))
        if "message" in self._items:
            if any((reports := self._reports(start)).values()):
                yield from self._extend("message", "", **reports)
            self._items["message"].logprobs += _logprobs(start, choice.tokens)
        response = self._finished(start, choice)
        for item, done in zip(self._items.values(), response["output"], strict=True):
            yield from self._conclude(item, done)
            yield self._event("output_item.done", output_index=item.index, item=done)
        yield self._event(response["status"], response=response)

    def failed(self, error: Json) -> str:
        """Two events: the official client raises on the first, whose `error` is nested too; Codex reads the second."""
        fault = error["error"]
        first = server_event({**fault, "type": "error", "sequence_number": next(self._sequence), **error}, "error")
        cause = {"code": fault["code"] or "server_error", "message": fault["message"]}
        response = {**self._head, "status": "failed", "output": [], "error": cause, "store": False}
        return first + self._event("failed", response=response)

    def _progress_of(self, response: ResponseObject) -> str:
        names = ["in_progress"] if self._is_created else ["created", "in_progress"]
        self._is_created = True
        return "".join(self._event(name, response=response) for name in names)

    def _conclude(self, item: _Item, done: Json) -> Iterator[str]:
        if item.is_custom:  # Its text is known only once its arguments are whole.
            yield self._event(f"{item.streams_as}.delta", **item.place, delta=done["input"])
        if not item.call:
            [part] = done["content"]
            yield self._event(f"{item.streams_as}.done", **item.place, text=part["text"], logprobs=item.logprobs)
            yield self._event("content_part.done", **item.place, part=part)
        elif item.streams_as:
            yield self._event(f"{item.streams_as}.done", **item.place, name=done["name"], **item.payload())

    def _origin(self, name: str) -> Origin:
        return self._origins.get(name, Origin(name))

    def _returnable(self, choice: Choice) -> dict[int, ToolCall]:
        """By their index. A built-in tool's arguments are an object, and a client would run half a command."""
        return {
            index: call
            for index, call in enumerate(choice.tool_calls)
            if self._origin(call.name).kind not in BUILTIN_TOOLS or arguments_of(call) is not None
        }

    def _reports(self, start: Start) -> Json:
        tokens = self._unreported
        self._unreported = []
        return {"logprobs": _logprobs(start, tokens), **traces(tokens)}

    def _add(self, kind: str) -> _Item:
        self._items[kind] = _Item(kind, len(self._items))
        return self._items[kind]

    def _add_call(self, index: int, call: ToolCall) -> _Item:
        origin = self._origin(call.name)
        fields: Json
        if origin.kind in BUILTIN_TOOLS:
            fields = BUILTIN_TOOLS[origin.kind].item_fields(arguments_of(call) or {})
        else:
            fields = {"name": origin.name, **({"namespace": origin.namespace} if origin.namespace else {})}
        kind = "custom_tool_call" if origin.kind == "custom" else f"{origin.kind}_call"
        self._items[index] = _Item(kind, len(self._items), {"call_id": call.id, **fields})
        return self._items[index]

    def _announce(self, item: _Item) -> Iterator[str]:
        yield self._event("output_item.added", output_index=item.index, item=item.json("in_progress"))
        if not item.call:
            yield self._event("content_part.added", **item.place, part=item.part())

    def _extend(self, key: str | int, text: str, **more: object) -> Iterator[str]:
        if key not in self._items:
            yield from self._announce(self._add(str(key)))
        item = self._items[key]
        item.pieces.append(text)
        if item.streams_as and not item.is_custom:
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
        usage: ResponseUsage = {
            "input_tokens": start.prompt_tokens,
            "input_tokens_details": {"cached_tokens": start.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finish.tokens,
            "output_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
            "total_tokens": start.prompt_tokens + finish.tokens,
        }
        items = list(self._items.values())
        begun = [item for item in items if any(item.pieces)]
        cut = {item.id for item in (*begun[-1:], items[-1]) if item.streams_as}  # The limit may fall in the reasoning.
        output = [item.json(status if item.id in cut else "completed") for item in items]
        response = self._response(start, status, output) | {"usage": None if "prompt" in start.uncounted else usage}
        if len(self._returnable(choice)) < len(choice.tool_calls):
            response.setdefault("warnings", []).append(_CUT_SHORT)
        if self._keep and not self._keep(response):
            response["store"] = False
            response.setdefault("warnings", []).append("the conversation is too large to store (--limit-stored-bytes)")
        return {**response, **traces(choice.tokens)}


def _logprobs(start: Start, tokens: Sequence[Token]) -> list[ScoredToken]:
    return [] if start.knobs.logprobs is None else list(map(scored_token, tokens))
