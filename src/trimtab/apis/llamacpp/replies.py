"""llama.cpp's replies, whole and streamed: their types, and writing them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.llamacpp.knobs import COMPLETION
from trimtab.apis.openai.replies import error_shape as openai_error
from trimtab.apis.reply import (
    Notes,
    Progress,
    Reply,
    ScoredToken,
    Traced,
    all_tokens,
    notes,
    numbered,
    scored_token,
    server_event,
    traces,
)
from trimtab.apis.route import ServedModel
from trimtab.apis.writing import write_knobs
from trimtab.core.events import UNKNOWN_ID, Choice, Delta, Result, Start, Token
from trimtab.errors import ContextLengthError, TrimtabError
from trimtab.knobs import Knobs

_STOP_TYPES = {"stop_string": "word", "length": "limit", "indent": "limit", "time": "limit"}


class LlamaCppChunk(TypedDict, total=False):
    """All that a gateway reads of one."""

    content: str
    tokens: list[int] | None
    completion_probabilities: list[ScoredToken] | None
    stop: bool
    stop_type: str | None
    truncated: bool
    tokens_evaluated: int
    tokens_predicted: int
    timings: dict[str, float | None] | None


class LlamaCppMessage(LlamaCppChunk, Notes, Traced, total=False):
    index: int
    model: str
    generation_settings: Json
    has_new_line: bool
    stopping_word: str
    tokens_cached: int


def error_shape(error: TrimtabError) -> Json:
    shaped = openai_error(error)["error"] | {"code": error.status}
    if error.code == "context_length_exceeded":
        shaped["type"] = "exceed_context_size_error"
        shaped["message"] = f"the request exceeds the available context size: {error}"
    if isinstance(error, ContextLengthError) and error.prompt_tokens:
        shaped |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return {"error": shaped}


def settings(knobs: Knobs) -> Json:
    """The chain and its numbers, under llama.cpp's names. Each choice repeats them, so what can be long is left out."""
    fields, _ = write_knobs(knobs, COMPLETION)
    return {name: value for name, value in fields.items() if name == "samplers" or isinstance(value, int | float)}


class LlamaCppReply(Reply):
    """`fields` are the paths of the only fields that the client wants."""

    def __init__(self, served: ServedModel, *, return_tokens: bool, fields: Sequence[str]) -> None:
        super().__init__()
        self._served = served
        self._return_tokens = return_tokens
        self._fields = fields

    def whole(self, results: Sequence[Result]) -> Mapping[str, Any] | list[Any]:
        replies = []
        for number, start, choice in numbered(results):
            listed = all_tokens(choice) if self._return_tokens else ()
            replies.append(self._summary(number, start, choice, _piece(start, choice.text, choice.tokens, listed)))
        return replies if len(replies) > 1 else replies[0]

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        message: LlamaCppMessage = {
            "index": progress.number,
            **_piece(progress.start, delta.text, delta.tokens, delta.tokens),
            "stop": False,
            "tokens_predicted": progress.tokens,
            "tokens_evaluated": progress.start.prompt_tokens,
        }
        yield server_event(message)

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        yield server_event(self._summary(number, start, choice, {"content": "", "tokens": []}))

    def _summary(self, number: int, start: Start, choice: Choice, piece: LlamaCppMessage) -> Mapping[str, Any]:
        finish = choice.finish
        timings = {
            "cache_n": start.cached_tokens,
            **_timings("prompt", start.prompt_tokens - start.cached_tokens, start.seconds),
            **_timings("predicted", finish.tokens, finish.seconds),
        }
        if finish.drafts.drafted:
            timings |= {"draft_n": finish.drafts.drafted, "draft_n_accepted": finish.drafts.accepted}
        reply: LlamaCppMessage = {
            "index": number,
            **piece,
            "stop": True,
            "model": self._served.name,
            "tokens_predicted": finish.tokens,
            "tokens_evaluated": start.prompt_tokens,
            "generation_settings": settings(start.knobs) | {"seed": start.seed, "n_ctx": self._served.context},
            "has_new_line": "\n" in choice.text,
            "truncated": start.truncated,
            "stop_type": _STOP_TYPES.get(finish.cause, "eos"),
            "stopping_word": finish.stop or "",
            "tokens_cached": start.prompt_tokens + max(finish.tokens - 1, 0),  # The last token is never evaluated.
            "timings": timings,
        }
        return {**(_picked(reply, self._fields) if self._fields else reply), **notes(start)}


def _piece(start: Start, text: str, tokens: Sequence[Token], listed: Sequence[Token]) -> LlamaCppMessage:
    ids = [token.id for token in listed if token.id != UNKNOWN_ID]
    piece: LlamaCppMessage = {"content": text, "tokens": ids}
    if start.knobs.logprobs is not None:
        entry = _with_probabilities if start.knobs.logprobs_mode == "processed" else scored_token
        piece["completion_probabilities"] = list(map(entry, tokens))
    return {**piece, **traces(tokens)}


def _with_probabilities(token: Token) -> ScoredToken:
    def entry(token: Token) -> ScoredToken:
        probability = None if token.logprob is None else math.exp(token.logprob)
        return {"id": token.id, "token": token.text, "bytes": list(token.bytes), "prob": probability}

    return {**entry(token), "top_probs": list(map(entry, token.top))}


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000.0 * seconds,
        f"{phase}_per_token_ms": 1000.0 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _picked(reply: LlamaCppMessage, paths: Sequence[str]) -> Json:
    """A path such as "timings/prompt_n" becomes a key as it stands. One that leads nowhere is left out."""
    picked = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked
