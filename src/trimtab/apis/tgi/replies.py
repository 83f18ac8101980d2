"""TGI's replies: their types, and writing them. Each message of a stream holds one token, and the last sums up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Required

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.reply import (
    Logprob,
    Notes,
    Progress,
    Reply,
    Traced,
    all_tokens,
    finite,
    notes,
    server_event,
    too_long,
    traces,
)
from trimtab.apis.values import unsigned
from trimtab.core.events import UNKNOWN_ID, Choice, Delta, Result, Start, Token
from trimtab.errors import TrimtabError

_REASONS = {"length": "length", "stop_string": "stop_sequence", "stop_token": "stop_sequence"}
_NO_TOKEN = Token(UNKNOWN_ID, b"")


class TgiToken(TypedDict, total=False):
    id: Required[int]
    text: Required[str]
    logprob: Logprob
    special: bool


class TgiDetails(TypedDict, total=False):
    finish_reason: Required[str]
    generated_tokens: int
    seed: int | None
    input_length: int  # In a stream. A whole reply has the next three instead.
    prefill: list[TgiToken]
    tokens: list[TgiToken]
    top_tokens: list[list[TgiToken]]


class TgiChunk(TypedDict, total=False):
    """All that a gateway reads of one."""

    token: TgiToken | None
    top_tokens: list[TgiToken] | None
    details: TgiDetails | None


class TgiMessage(TgiChunk, Notes, Traced, total=False):
    index: int
    generated_text: str | None


def error_shape(error: TrimtabError) -> Json:
    kind = "validation" if error.status < 500 else "generation"
    if error.status in (429, 503):
        kind = "overloaded"
    message = too_long(
        error, "`inputs` must have less than {context} tokens. Given: {tokens}", "`inputs` must have less tokens"
    )
    return {"error": message, "error_type": kind}


@dataclass
class TgiReply(Reply):
    """`opening_text` goes before the generated text. `listed` puts the whole reply in a list, as `POST /` does."""

    details: bool
    opening_text: str
    listed: bool
    one_choice = True

    def __post_init__(self) -> None:
        super().__init__()
        self._sent = 0
        self._early = ""  # Text that has come before its token.
        self._held: TgiMessage | None = None

    def whole(self, results: Sequence[Result]) -> TgiMessage | list[TgiMessage]:
        start = results[0].start
        choice = results[0].choices[0]
        reply: TgiMessage = {"generated_text": self.opening_text + choice.text}
        reply = {**reply, **notes(start), **traces(choice.tokens)}
        if self.details or start.prompt or start.knobs.logprobs is not None:
            tokens = all_tokens(choice)
            details = _details(start, choice)
            details["prefill"] = list(map(_token, start.prompt))
            details["tokens"] = list(map(_token, tokens))
            if start.knobs.logprobs:
                details["top_tokens"] = [list(map(_token, token.top)) for token in tokens]
            reply["details"] = details
        return [reply] if self.listed else reply

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        knobs = progress.start.knobs
        whole = self._early + delta.text
        # Part of a token's text may come before the token. But only with logprobs are tokens sure to come at all.
        self._early = whole if not delta.tokens and knobs.logprobs is not None else ""
        if self._early:
            return
        tokens = delta.tokens or (_NO_TOKEN,)
        texts = [token.text for token in tokens]
        if "".join(texts) != whole:  # A character or a stop is split between tokens.
            if whole and all(token.special for token in tokens):  # Clients skip the text of those.
                tokens = (*tokens, _NO_TOKEN)
            bearer = max((index for index, token in enumerate(tokens) if not token.special), default=0)
            texts = [whole if index == bearer else "" for index in range(len(tokens))]
        for token, text in zip(tokens, texts, strict=True):
            yield from self._release()
            self._held = self._message(token, text)
        # The last token shares its message with the summary, so one that may be the last waits for the next event.
        if progress.tokens != knobs.max_output_tokens and not any(stop.endswith(whole[-1:]) for stop in knobs.stop):
            yield from self._release()

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        if self._early:
            yield from self._release()
            self._held = self._message(_NO_TOKEN, self._early)
        if len(tokens := all_tokens(choice)) > len(choice.tokens):
            yield from self._release()
            # A stop id's text is left out, and only a special token tells clients to leave it out.
            self._held = self._message(tokens[-1], tokens[-1].text if tokens[-1].special else "")
        details = _details(start, choice) | {"input_length": start.prompt_tokens} if self.details else None
        summary: TgiMessage = {"generated_text": self.opening_text + choice.text, "details": details}
        yield server_event({**(self._held or self._message(_NO_TOKEN, "")), **summary, **notes(start)})

    def _release(self) -> Iterator[str]:
        held = self._held
        self._held = None
        if held:
            yield server_event(held)

    def _message(self, token: Token, text: str) -> TgiMessage:
        self._sent += 1
        message: TgiMessage = {"index": self._sent, "token": {**_token(token), "text": text}}
        if token.top:
            message["top_tokens"] = list(map(_token, token.top))
        return {**message, "generated_text": None, "details": None, **traces([token])}


def _token(token: Token) -> TgiToken:
    return {"id": max(token.id, 0), "text": token.text, "logprob": finite(token.logprob), "special": token.special}


def _details(start: Start, choice: Choice) -> TgiDetails:
    reason = _REASONS.get(choice.finish.cause, "eos_token")
    seed = None if start.seed is None else unsigned(start.seed)
    return {"finish_reason": reason, "generated_tokens": choice.finish.tokens, "seed": seed}
