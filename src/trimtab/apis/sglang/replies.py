"""SGLang's replies: their types, and writing them. Each message of a stream holds all of its choice so far."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NotRequired, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.openai.replies import error_shape as openai_error
from trimtab.apis.reply import (
    Notes,
    Progress,
    Reply,
    Traced,
    all_tokens,
    finite,
    notes,
    numbered,
    server_event,
    too_long,
    traces,
)
from trimtab.core.events import UNKNOWN_ID, Choice, Delta, Finish, Result, Start, Token
from trimtab.errors import TrimtabError

# Messages come less often as they grow, which keeps a stream's cost linear in its length.
_ENTRIES_PER_DELTA = 256


ScoreEntry: TypeAlias = tuple[float | None, int, str | None]  # A log probability, an id, and the text if it is wanted.


class FinishReason(TypedDict, total=False):
    type: Required[Literal["stop", "length"]]
    length: int
    matched: int | str | None


class MetaInfo(Notes, Traced, total=False):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float
    input_token_logprobs: list[ScoreEntry]
    output_token_logprobs: list[ScoreEntry]
    input_top_logprobs: list[list[ScoreEntry] | None]
    output_top_logprobs: list[list[ScoreEntry] | None]


class SGLangOutput(TypedDict):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: NotRequired[int]


def error_shape(error: TrimtabError) -> Json:
    message = too_long(
        error,
        "The input ({tokens} tokens) is longer than the model's context length ({context} tokens)",
        "The input is longer than the model's context length",
    )
    return {"error": openai_error(error)["error"] | {"message": message}}


class SGLangReply(Reply):
    """A `batch` is answered with a list. The prompt is scored from the token `scored_from`, if that is not None."""

    def __init__(self, *, batch: bool, scored_from: int | None, with_text: bool) -> None:
        super().__init__()
        self._batch = batch
        self._scored_from = scored_from
        self._with_text = with_text
        self._id = secrets.token_hex(14)
        self._sent = Counter[int]()  # For each choice, how many deltas its last message held.

    def whole(self, results: Sequence[Result]) -> SGLangOutput | list[SGLangOutput]:
        replies = [self._finished(*made) for made in numbered(results)]
        return replies if self._batch or len(replies) > 1 else replies[0]

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        start = progress.start
        count = len(progress.deltas)
        entries = (len(start.prompt) + count) * (1 + (start.knobs.logprobs or 0))
        if count - self._sent[progress.number] < entries // _ENTRIES_PER_DELTA:
            return
        self._sent[progress.number] = count
        text = "".join(earlier.text for earlier in progress.deltas)
        tokens = [token for earlier in progress.deltas for token in earlier.tokens]
        yield server_event(self._output(progress.number, start, text, tokens))

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        yield server_event(self._finished(number, start, choice))

    def end(self) -> Iterator[str]:
        yield "data: [DONE]\n\n"

    def _finished(self, number: int, start: Start, choice: Choice) -> SGLangOutput:
        finish = choice.finish
        output = self._output(number, start, choice.text, all_tokens(choice))
        meta = output["meta_info"]
        meta["finish_reason"] = _finish_reason(finish)
        meta["completion_tokens"] = finish.tokens
        meta["e2e_latency"] = start.seconds + finish.seconds
        if traced := traces(choice.tokens):
            meta["trace"] = traced["trace"]
        return output

    def _output(self, number: int, start: Start, text: str, tokens: Sequence[Token]) -> SGLangOutput:
        meta: MetaInfo = {
            "id": f"{self._id}{number:04x}",
            "finish_reason": None,
            "prompt_tokens": start.prompt_tokens,
            "completion_tokens": len(tokens),
            "cached_tokens": start.cached_tokens,
        }
        meta = {**meta, **notes(start)}
        prompt = start.prompt[self._scored_from :]
        if start.knobs.logprobs is not None:
            meta["input_token_logprobs"] = self._entries(prompt)
            meta["output_token_logprobs"] = self._entries(tokens)
        if start.knobs.logprobs:
            meta["input_top_logprobs"] = [self._entries(token.top) or None for token in prompt]
            meta["output_top_logprobs"] = [self._entries(token.top) or None for token in tokens]
        ids = [token.id for token in tokens if token.id != UNKNOWN_ID]
        output: SGLangOutput = {"text": text, "output_ids": ids, "meta_info": meta}
        if self._batch or start.knobs.n > 1:
            output["index"] = number
        return output

    def _entries(self, tokens: Sequence[Token]) -> list[ScoreEntry]:
        return [(finite(token.logprob), token.id, token.text if self._with_text else None) for token in tokens]


def _finish_reason(finish: Finish) -> FinishReason:
    if finish.reason == "length":
        return {"type": "length", "length": finish.tokens}
    return {"type": "stop", "matched": finish.last_token.id if finish.last_token else finish.stop}
