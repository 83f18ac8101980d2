"""The shapes of llama.cpp's replies, whole and streamed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from trimtab.apis.extras import all_tokens, notes, token_logprob, traces
from trimtab.apis.gathering import GatheringReply, Progress, numbered
from trimtab.apis.llamacpp.targets import TARGETS
from trimtab.apis.openai.replies import error_shape as openai_error
from trimtab.apis.route import Json, ServedModel, server_event
from trimtab.apis.writing import write_knobs
from trimtab.core.events import UNKNOWN_ID, Choice, Delta, Result, Start, Token
from trimtab.errors import TrimtabError
from trimtab.knobs import Knobs

_STOP_TYPES = {"stop_string": "word", "length": "limit", "indent": "limit", "time": "limit"}


def error_shape(error: TrimtabError) -> Json:
    shaped = openai_error(error)["error"] | {"code": error.status}
    return {
        "error": shaped | ({"type": "exceed_context_size_error"} if error.code == "context_length_exceeded" else {})
    }


def settings(knobs: Knobs) -> Json:
    """The chain and its numbers, under llama.cpp's names. Each choice repeats them, so what can be long is left out."""
    fields = write_knobs(knobs, TARGETS[0]).body
    return {name: value for name, value in fields.items() if name == "samplers" or isinstance(value, int | float)}


class CompletionReply(GatheringReply):
    """`fields` are the paths of the only fields that the client wants."""

    def __init__(self, served: ServedModel, *, return_tokens: bool, fields: Sequence[str]) -> None:
        super().__init__()
        self._served, self._return_tokens, self._fields = served, return_tokens, fields

    def whole(self, results: Sequence[Result]) -> Json | list[Any]:
        replies = [
            self._summary(number, start, choice, _piece(start, choice.text, choice.tokens, self._ids(choice)))
            for number, start, choice in numbered(results)
        ]
        return replies if len(replies) > 1 else replies[0]

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        start = progress.start
        counts = {"tokens_predicted": progress.tokens, "tokens_evaluated": start.prompt_tokens}
        piece = _piece(start, delta.text, delta.tokens, delta.tokens)
        yield server_event({"index": progress.number, **piece, "stop": False, **counts})

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        yield server_event(self._summary(number, start, choice, {"content": "", "tokens": []}))

    def _ids(self, choice: Choice) -> Sequence[Token]:
        return all_tokens(choice) if self._return_tokens else ()

    def _summary(self, number: int, start: Start, choice: Choice, piece: Json) -> Json:
        finish = choice.finish
        timings = {
            "cache_n": start.cached_tokens,
            **_timings("prompt", start.prompt_tokens - start.cached_tokens, start.seconds),
            **_timings("predicted", finish.tokens, finish.seconds),
        }
        reply = {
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
        return (_picked(reply, self._fields) if self._fields else reply) | notes([start])


def _piece(start: Start, text: str, tokens: Sequence[Token], listed: Sequence[Token]) -> Json:
    piece = {"content": text, "tokens": [token.id for token in listed if token.id != UNKNOWN_ID], **traces(tokens)}
    if start.knobs.logprobs is None:
        return piece
    entries = map(token_logprob, tokens)
    processed = start.knobs.logprobs_mode == "processed"
    return piece | {"completion_probabilities": list(map(_as_probabilities, entries) if processed else entries)}


def _as_probabilities(entry: Json) -> Json:
    plain = {key: entry[key] for key in ("id", "token", "bytes")}
    plain["prob"] = None if entry["logprob"] is None else math.exp(entry["logprob"])
    return plain | (
        {"top_probs": list(map(_as_probabilities, entry["top_logprobs"]))} if "top_logprobs" in entry else {}
    )


def _timings(phase: str, tokens: int, seconds: float) -> Json:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000.0 * seconds,
        f"{phase}_per_token_ms": 1000.0 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }


def _picked(reply: Json, paths: Sequence[str]) -> Json:
    """A path such as "timings/prompt_n" becomes a key as it stands. One that leads nowhere is left out."""
    picked = {}
    for path in paths:
        value: Any = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            picked[path] = value
    return picked
