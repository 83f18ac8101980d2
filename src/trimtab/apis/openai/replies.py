"""OpenAI's chat and completion replies, whole and streamed: their types, and writing them."""

from __future__ import annotations

import secrets
import time
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.reply import (
    Logprob,
    Notes,
    Progress,
    Reply,
    ScoredToken,
    Traced,
    all_tokens,
    finite,
    late_warnings,
    notes,
    numbered,
    scored_token,
    server_event,
    too_long,
    trace_entry,
    traces,
)
from trimtab.core.events import Choice, Delta, Finish, Result, Start, Token
from trimtab.errors import TrimtabError
from trimtab.text.tools import CallDelta

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class FunctionPiece(TypedDict, total=False):
    name: str | None
    arguments: str | None


class CallPiece(TypedDict, total=False):
    index: int
    id: str | None
    type: str | None
    function: FunctionPiece


class ReplyMessage(TypedDict, total=False):
    role: str | None
    content: str | None
    reasoning_content: str | None
    tool_calls: list[CallPiece] | None
    reasoning: str | None  # Some upstreams' name for reasoning_content.
    refusal: str | None


class ChoiceLogprobs(TypedDict, total=False):
    """A chat's are in `content`, and a completion's in the others."""

    content: list[ScoredToken] | None
    tokens: list[str] | None
    token_logprobs: list[Logprob] | None
    top_logprobs: list[dict[str, Logprob] | None] | None
    text_offset: list[int] | None


class ReplyChoice(Traced, total=False):
    index: int
    text: str | None
    message: ReplyMessage | None
    delta: ReplyMessage | None
    logprobs: ChoiceLogprobs | None
    finish_reason: str | None
    seed: int | None
    end_trace: Json
    drafts: dict[str, int]
    stop_reason: int | str | None  # What ended the text, from vLLM,
    matched_stop: int | str | None  # and from SGLang.


class TokenDetails(TypedDict, total=False):
    cached_tokens: int | None
    reasoning_tokens: int | None
    accepted_prediction_tokens: int | None
    rejected_prediction_tokens: int | None


class Usage(TokenDetails, total=False):
    """Some upstreams give the details at this level."""

    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    prompt_tokens_details: TokenDetails | None
    completion_tokens_details: TokenDetails | None


class RunningCounts(TypedDict, total=False):
    """llama.cpp's."""

    cache_n: int
    prompt_n: int
    predicted_n: int


class CompletionChunk(TypedDict, total=False):
    choices: list[ReplyChoice] | None
    usage: Usage | None
    timings: RunningCounts | None


class NotedChunk(CompletionChunk, total=False):
    """All that a gateway reads of one."""

    system_fingerprint: str | None
    template_date: str | None


class Completion(CompletionChunk, Notes, total=False):
    id: str
    created: int
    model: str
    object: str


def error_shape(error: TrimtabError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    message = too_long(
        error,
        "This model's maximum context length is {context} tokens",
        "This model's maximum context length is exceeded",
    )
    return {"error": {"message": message, "type": kind, "param": error.param, "code": error.code}}


def usage(starts: Collection[Start], finishes: Sequence[Finish]) -> Usage | None:
    """What a gateway's upstream has not counted is left out."""
    uncounted = {count for start in starts for count in start.uncounted}
    if "prompt" in uncounted:
        return None
    prompt = sum(start.prompt_tokens for start in starts)
    output = sum(finish.tokens for finish in finishes)
    of_prompt: TokenDetails = {}
    if "cached" not in uncounted:
        of_prompt["cached_tokens"] = sum(start.cached_tokens for start in starts)
    of_output: TokenDetails = {}
    if "reasoning" not in uncounted:
        of_output["reasoning_tokens"] = sum(finish.reasoning_tokens for finish in finishes)
    if "prediction" not in uncounted:
        of_output["accepted_prediction_tokens"] = sum(finish.drafts.prediction_accepted for finish in finishes)
        of_output["rejected_prediction_tokens"] = sum(finish.drafts.prediction_rejected for finish in finishes)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": of_prompt,
        "completion_tokens_details": of_output,
    }


class _ChoicesReply(Reply):
    """What a chat's reply shares with a completion's: all but the fields of a choice."""

    sums_up = False
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, *, include_usage: bool = False, usage_at_finish: bool = False) -> None:
        """`include_usage` adds a chunk without choices, which Mistral's clients cannot take."""
        super().__init__()
        self.id = identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head: Completion = {"id": identity, "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        self._usage_at_finish = usage_at_finish
        self._finishes: list[Finish] = []

    @abstractmethod
    def _whole_choice(self, index: int, start: Start, choice: Choice) -> ReplyChoice: ...

    @abstractmethod
    def _first_choice(self, index: int, start: Start) -> ReplyChoice: ...

    @abstractmethod
    def _next_choice(self, index: int, start: Start, delta: Delta) -> ReplyChoice: ...

    def _last_choice(self, index: int, start: Start, finish: Finish) -> ReplyChoice:
        return self._next_choice(index, start, Delta(finish.choice))

    def whole(self, results: Sequence[Result]) -> Completion:
        choices = []
        for index, start, choice in numbered(results):
            written = _choice(index, self._whole_choice(index, start, choice), choice.tokens, choice.finish)
            if len(results) > 1 and start.seed is not None:  # Unless one was given, each prompt has drawn its own.
                written["seed"] = start.seed
            choices.append(written)
        starts = [result.start for result in results]
        totals = usage(starts, [choice.finish for result in results for choice in result.choices])
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": totals, **notes(*starts)}

    def opening(self, numbers: range, start: Start) -> Iterator[str]:
        if start.fingerprint:  # In every chunk, since clients keep that of the last.
            self._head["system_fingerprint"] = start.fingerprint
        for number in numbers:
            first: Completion = {"choices": [_choice(number, self._first_choice(number, start))]}
            yield self._chunk({**first, **notes(start)})

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        fields = self._next_choice(progress.number, progress.start, delta)
        yield self._chunk({"choices": [_choice(progress.number, fields, delta.tokens)]})

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        finish = choice.finish
        self._finishes.append(finish)
        closing = _choice(number, self._last_choice(number, start, finish), finish=finish)
        if start.knobs.trace and finish.drafts.drafted:  # Only then, since the counts depend on the clock.
            closing["drafts"] = {"drafted": finish.drafts.drafted, "accepted": finish.drafts.accepted}
        chunk: Completion = {"choices": [closing]}
        if warnings := late_warnings(start):
            chunk["warnings"] = warnings
        if self._usage_at_finish:
            chunk["usage"] = usage(self._starts.values(), self._finishes)
        yield self._chunk(chunk)

    def end(self) -> Iterator[str]:
        if self._include_usage:
            yield self._chunk({"choices": [], "usage": usage(self._starts.values(), self._finishes)})
        yield "data: [DONE]\n\n"

    def _chunk(self, fields: Completion) -> str:
        return server_event({**self._head, "object": self.chunk_object, **fields})


def _choice(index: int, fields: ReplyChoice, tokens: Sequence[Token] = (), finish: Finish | None = None) -> ReplyChoice:
    choice: ReplyChoice = {"index": index, "logprobs": None, **fields, **traces(tokens)}
    if finish and finish.last_token and finish.last_token.trace:
        choice["end_trace"] = trace_entry(finish.last_token)
    choice["finish_reason"] = finish.reason if finish else None
    return choice


class ChatReply(_ChoicesReply):
    prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_choice(self, index: int, start: Start, choice: Choice) -> ReplyChoice:
        calls = [_call(call.id, call.name, call.arguments) for call in choice.tool_calls]
        content = None if calls and not choice.text else choice.text
        message: ReplyMessage = {"role": "assistant", **_message(content, choice.reasoning, calls)}
        return {"message": message, "logprobs": _chat_logprobs(start, choice.tokens)}

    def _first_choice(self, index: int, start: Start) -> ReplyChoice:
        return {"delta": {"role": "assistant", "content": ""}}

    def _next_choice(self, index: int, start: Start, delta: Delta) -> ReplyChoice:
        # Every chunk has a string as content, without which some editors' clients crash.
        message = _message(delta.text, delta.reasoning, list(map(_call_piece, delta.calls)))
        return {"delta": message, "logprobs": _chat_logprobs(start, delta.tokens) if delta.tokens else None}


def _message(content: str | None, reasoning: str, calls: list[CallPiece]) -> ReplyMessage:
    message: ReplyMessage = {"content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _call(identity: str, name: str, arguments: str) -> CallPiece:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_piece(piece: CallDelta) -> CallPiece:
    if piece.id is None or piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, **_call(piece.id, piece.name, piece.arguments)}


def _chat_logprobs(start: Start, tokens: Sequence[Token]) -> ChoiceLogprobs | None:
    return None if start.knobs.logprobs is None else {"content": list(map(scored_token, tokens))}


class CompletionReply(_ChoicesReply):
    prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: str, *, include_usage: bool = False) -> None:
        super().__init__(model, include_usage=include_usage)
        self._offsets: dict[int, int] = {}  # For each choice, the characters that its tokens have begun so far.
        self._latest: dict[int, Token] = {}

    def _whole_choice(self, index: int, start: Start, choice: Choice) -> ReplyChoice:
        # An evaluator cuts the last token off an echo, and so needs it there even if it ended the text.
        tokens = (*start.prompt, *all_tokens(choice)) if start.prompt else choice.tokens
        return self._text(index, start, start.prompt_text + choice.text, tokens)

    def _first_choice(self, index: int, start: Start) -> ReplyChoice:
        return self._text(index, start, start.prompt_text, start.prompt)

    def _next_choice(self, index: int, start: Start, delta: Delta) -> ReplyChoice:
        return self._text(index, start, delta.text, delta.tokens)

    def _last_choice(self, index: int, start: Start, finish: Finish) -> ReplyChoice:
        ending = finish.last_token
        if start.prompt and ending and ending is not self._latest.get(index):
            return self._text(index, start, "", [ending])
        return self._text(index, start, "", [])

    def _text(self, index: int, start: Start, text: str, tokens: Sequence[Token]) -> ReplyChoice:
        if start.knobs.logprobs is None:
            return {"text": text}
        if index not in self._offsets:  # A BOS, or SentencePiece's first space, comes before the prompt's text.
            self._offsets[index] = len(start.prompt_text) - sum(map(_characters, start.prompt))
        offsets = []
        for token in tokens:
            offsets.append(max(self._offsets[index], 0))
            in_output = self._offsets[index] >= len(start.prompt_text)
            if not (in_output and token.special and start.knobs.skip_special_tokens):
                self._offsets[index] += _characters(token)
            self._latest[index] = token
        logprobs: ChoiceLogprobs = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [finite(token.logprob) for token in tokens],
            "top_logprobs": list(map(_alternatives, tokens)),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}


def _characters(token: Token) -> int:
    """How many begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in token.bytes)


def _alternatives(token: Token) -> Json | None:
    """The best tokens and the one drawn, by text. Of two that look alike, the likelier stays."""
    if token.logprob is None:
        return None
    alternatives: Json = {}
    for other in (*token.top, token):
        alternatives.setdefault(other.text, finite(other.logprob))
    return alternatives
