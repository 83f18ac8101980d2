"""The shapes of OpenAI's chat and completion replies, whole and streamed."""

from __future__ import annotations

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from trimtab.apis.extras import all_tokens, finite, notes, token_logprob, trace_entry, traces
from trimtab.apis.gathering import numbered
from trimtab.apis.route import Json, Reply, server_event
from trimtab.core.events import Choice, Delta, Event, Finish, Result, Start, Token
from trimtab.errors import TrimtabError
from trimtab.text.tool_calls import CallDelta

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_shape(error: TrimtabError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def usage(starts: Iterable[Start], finishes: Sequence[Finish]) -> Json:
    prompt, cached = map(sum, zip(*((start.prompt_tokens, start.cached_tokens) for start in starts), strict=True))
    output = sum(finish.tokens for finish in finishes)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": sum(finish.reasoning_tokens for finish in finishes)},
    }


class _Choices(Reply):
    """Choices are numbered through all prompts: the first prompt's n, then the second's."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, *, include_usage: bool = False, usage_at_finish: bool = False) -> None:
        """`include_usage` adds a chunk without choices, which Mistral's clients cannot take."""
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._include_usage, self._usage_at_finish = include_usage, usage_at_finish
        self._starts: dict[int, Start] = {}
        self._finishes: list[Finish] = []

    @abstractmethod
    def _whole_choice(self, index: int, start: Start, choice: Choice) -> Json: ...

    @abstractmethod
    def _opening(self, index: int, start: Start) -> Json: ...

    @abstractmethod
    def _more(self, index: int, start: Start, delta: Delta) -> Json: ...

    def _closing(self, index: int, start: Start, finish: Finish) -> Json:
        return self._more(index, start, Delta(finish.choice))

    def whole(self, results: Sequence[Result]) -> Json:
        starts = [result.start for result in results]
        made = numbered(results)
        choices = [
            _choice(index, self._whole_choice(index, start, choice) | traces(choice.tokens), choice.finish)
            for index, start, choice in made
        ]
        if len(results) > 1:  # Unless a seed was given, each prompt has drawn its own.
            choices = [choice | {"seed": start.seed} for choice, (_, start, _) in zip(choices, made, strict=True)]
        totals = usage(starts, [choice.finish for _, _, choice in made])
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": totals, **notes(starts)}

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if isinstance(event, Start):
            self._starts[index] = event
            for number in range(index * event.knobs.n, (index + 1) * event.knobs.n):
                yield self._chunk([_choice(number, self._opening(number, event))], **notes([event]))
            return
        start = self._starts[index]
        number = index * start.knobs.n + event.choice
        if isinstance(event, Delta):
            yield self._chunk([_choice(number, self._more(number, start, event) | traces(event.tokens))])
        else:
            self._finishes.append(event)
            self._starts[index] = event.start or start
            so_far = {"usage": usage(self._starts.values(), self._finishes)} if self._usage_at_finish else {}
            yield self._chunk([_choice(number, self._closing(number, start, event), event)], **so_far)

    def end(self) -> Iterator[str]:
        if self._include_usage:
            yield self._chunk([], usage=usage(self._starts.values(), self._finishes))
        yield "data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **more: object) -> str:
        return server_event({**self._head, "object": self.chunk_object, "choices": choices, **more})


def _choice(index: int, fields: Json, finish: Finish | None = None) -> Json:
    ending = finish.last_token if finish else None
    why = {"end_trace": trace_entry(ending)} if ending and ending.trace else {}
    return {"index": index, "logprobs": None, **fields, **why, "finish_reason": finish.reason if finish else None}


class ChatReply(_Choices):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_choice(self, index: int, start: Start, choice: Choice) -> Json:
        calls = [_call(call.id, call.name, call.arguments) for call in choice.tool_calls]
        message = {"role": "assistant", "content": choice.text if choice.text or not calls else None}
        return {"message": message | _beside_text(choice.reasoning, calls), **_chat_logprobs(start, choice.tokens)}

    def _opening(self, index: int, start: Start) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _more(self, index: int, start: Start, delta: Delta) -> Json:
        # Every chunk has a string as content, without which some editors' clients crash.
        fields = {"content": delta.text} | _beside_text(delta.reasoning, list(map(_call_piece, delta.calls)))
        return {"delta": fields, **(_chat_logprobs(start, delta.tokens) if delta.tokens else {})}


def _beside_text(reasoning: str, calls: list[Json]) -> Json:
    return {key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}


def _call(identity: str, name: str, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_piece(piece: CallDelta) -> Json:
    if piece.id is None or piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index, **_call(piece.id, piece.name, piece.arguments)}


def _chat_logprobs(start: Start, tokens: Sequence[Token]) -> Json:
    return {} if start.knobs.logprobs is None else {"logprobs": {"content": list(map(token_logprob, tokens))}}


class CompletionReply(_Choices):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, *, include_usage: bool = False) -> None:
        super().__init__(model, include_usage=include_usage)
        self._offsets: dict[int, int] = {}  # For each choice, the characters that its tokens have begun so far.
        self._latest: dict[int, Token] = {}

    def _whole_choice(self, index: int, start: Start, choice: Choice) -> Json:
        # An evaluator cuts the last token off an echo, and so needs it there even if it ended the text.
        tokens = (*start.prompt, *all_tokens(choice)) if start.prompt else choice.tokens
        return self._text(index, start, start.prompt_text + choice.text, tokens)

    def _opening(self, index: int, start: Start) -> Json:
        return self._text(index, start, start.prompt_text, start.prompt)

    def _more(self, index: int, start: Start, delta: Delta) -> Json:
        return self._text(index, start, delta.text, delta.tokens)

    def _closing(self, index: int, start: Start, finish: Finish) -> Json:
        ending = finish.last_token
        owed = start.prompt and ending is not self._latest.get(index)
        return self._text(index, start, "", [ending] if owed and ending else [])

    def _text(self, index: int, start: Start, text: str, tokens: Sequence[Token]) -> Json:
        if start.knobs.logprobs is None:
            return {"text": text}
        if index not in self._offsets:  # A BOS, or SentencePiece's first space, comes before the prompt's text.
            self._offsets[index] = len(start.prompt_text) - sum(map(_characters, start.prompt))
        offsets = []
        for token in tokens:
            offsets.append(max(self._offsets[index], 0))
            hidden = (
                token.special and start.knobs.skip_special_tokens and self._offsets[index] >= len(start.prompt_text)
            )
            self._offsets[index] += 0 if hidden else _characters(token)
            self._latest[index] = token
        logprobs = {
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
