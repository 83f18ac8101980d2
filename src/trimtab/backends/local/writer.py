"""Turning one choice's final tokens into events: whole characters, no part of a stop, reasoning and calls apart."""

from __future__ import annotations

import codecs
import time
from collections import deque
from collections.abc import Sequence

from trimtab.backends.local.plan import Plan
from trimtab.core.events import Cause, Delta, Event, Finish, Token, reason_for
from trimtab.core.request import Chat
from trimtab.sampling.constraint import Acceptor
from trimtab.sampling.sampler import Draw
from trimtab.text.stops import IndentLimit, Patterns, StopMatcher
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tool_calls import MARKERS, CallDelta, CallParser


def describe(tokenizer: Tokenizer, draw: Draw) -> Token:
    def plain(token: int, logprob: float | None = None) -> Token:
        return Token(token, tokenizer.pieces[token], token in tokenizer.special, logprob)

    token, scores, trace = draw
    if scores is None and trace is None:
        return plain(token)
    top = tuple(plain(*other) for other in scores.top) if scores else ()
    candidates = tuple(map(plain, trace.tokens)) if trace else ()
    logprob = scores.logprob if scores else None
    return Token(token, tokenizer.pieces[token], token in tokenizer.special, logprob, top, trace, candidates)


class Writer:
    """Feed tokens with `write` until `finished`, and take the events from `events`."""

    def __init__(self, plan: Plan, index: int) -> None:
        self.events: list[Event] = []
        self.finished = False
        self.count = 0  # Tokens written, less those that only rewrite the healed end of the prompt.
        self.reasoning_count = 0
        self._plan, self._index, self._started = plan, index, time.monotonic()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[tuple[Token, int, int]] = deque()  # Each token with the span of its text.
        self._decoded = self._released = 0  # In characters.
        self._thoughts: StopMatcher | None = None
        self._opening = 0  # Tokens of the marker that opens the reasoning, which show no text.

        knobs, tokenizer = plan.knobs, plan.tokenizer
        self._stops = StopMatcher(Patterns(knobs.stop), include=knobs.include_stop)
        self._indent = IndentLimit(plan.request.min_indent) if plan.request.min_indent else None
        self._calls = CallParser(plan.tools.functions, parallel=plan.tools.parallel) if plan.tools else None
        markers = [*(MARKERS if plan.tools else ()), *([plan.reasoning.close] if plan.reasoning else ())]
        self._shown_markers = {tokenizer.find(marker) for marker in markers}
        healed = tokenizer.decode(plan.taken_back)
        self._hidden = len(healed.encode())  # Bytes still to come that belong to the prompt.
        self._acceptor = Acceptor(plan.grammar) if plan.grammar and plan.constrained and knobs.stop else None
        if self._acceptor:
            self._acceptor.advance(healed)
        # SentencePiece spells a turn's first word with a space that is not part of the message.
        starts_turn = isinstance(plan.request.prompt, Chat) and not plan.request.prompt.continue_final
        self._strip = " " if starts_turn and tokenizer.adds_space and not plan.grammar else ""

    @property
    def answer_count(self) -> int:
        return self.count - self.reasoning_count

    def is_end(self, token: int) -> bool:
        return token in self._plan.end_tokens and not self._plan.knobs.ignore_eos

    def visible(self, tokens: Sequence[int]) -> list[bytes]:
        """The bytes that each token would add, if these were written next."""
        tokenizer, hidden, texts = self._plan.tokenizer, self._hidden, []
        for token in tokens:
            skipped = self._plan.knobs.skip_special_tokens and token in tokenizer.special
            silent = self.is_end(token) or (skipped and token not in self._shown_markers)
            texts.append(b"" if silent else tokenizer.pieces[token][hidden:])
            hidden = max(hidden - len(tokenizer.pieces[token]), 0)
        return texts

    def begin_reasoning(self, opening_tokens: int) -> None:
        assert self._plan.reasoning is not None
        self._thoughts, self._strip = StopMatcher(Patterns([self._plan.reasoning.close])), "\n "
        self._opening = opening_tokens

    def write(self, draw: Draw) -> None:
        if self.finished:
            return
        plan, token = self._plan, describe(self._plan.tokenizer, draw)
        is_stop_id = self._thoughts is None and token.id in plan.knobs.stop_token_ids
        [data] = [b""] if self.count < self._opening else self.visible([token.id])
        only_heals = 0 < len(token.bytes) <= self._hidden
        self._hidden = max(self._hidden - len(token.bytes), 0)
        if only_heals:
            return
        self.count += 1
        self.reasoning_count += self._thoughts is not None
        if is_stop_id or self.is_end(token.id):
            if is_stop_id and plan.knobs.include_stop and not plan.constrained:
                self._add(token, token.bytes)
            self.finish("stop_token" if is_stop_id else "end_token", last_token=token)
            return
        self._add(token, data)
        limit = plan.request.time_limit
        if limit is not None and b"\n" in data and time.monotonic() - self._started > limit:
            self.finish("time")

    def finish(self, cause: Cause, last_token: Token | None = None) -> None:
        """End now, unless the text has just ended of itself. What was held back is let out."""
        if not self.finished:
            self._pass_on(self._decoder.decode(b"", final=True))
        if self.finished:
            return
        if self._thoughts:
            self._emit_reasoning(self._stripped(self._thoughts.flush()))
        self._emit_answer(self._stops.flush())
        self._end(cause, last_token)

    def _add(self, token: Token, data: bytes) -> None:
        text = self._decoder.decode(data)
        incomplete = bool(self._decoder.getstate()[0])  # Then the token also owns a character yet to come.
        self._waiting.append((token, self._decoded, self._decoded + len(text) + incomplete))
        self._pass_on(text)

    def _pass_on(self, text: str) -> None:
        self._decoded += len(text)
        if self._thoughts:
            thoughts = self._thoughts
            self._emit_reasoning(self._stripped(thoughts.feed(text)))
            if thoughts.matched is None:
                return
            text = thoughts.after
            if self._plan.constrained:  # What shares a token with the marker was not drawn under the constraint.
                text, self._decoded = "", self._decoded + len(self._decoder.decode(b"", final=True))
            self._released = self._decoded - len(text)
            self._thoughts, self._strip = None, "" if self._plan.constrained else "\n "
        text = self._stripped(text)
        self._emit_answer(self._stops.feed(self._indent.feed(text) if self._indent else text, self._may_stop))
        if self._stops.matched is not None:
            self._end("stop_string")
        elif self._indent and self._indent.reached:
            self._emit_answer(self._stops.flush())
            self._end("indent")
        elif self._calls and self._calls.done:
            self._end("constraint")

    def _stripped(self, text: str) -> str:
        """Without the blanks that open a stage."""
        if not self._strip or not text:
            return text
        kept = text.removeprefix(" ") if self._strip == " " else text.lstrip(self._strip)
        self._released += len(text) - len(kept)
        self._strip = "" if kept or self._strip == " " else self._strip
        return kept

    def _may_stop(self, ending: str) -> bool:
        long_enough = self.answer_count > self._plan.knobs.min_output_tokens
        return long_enough and (self._acceptor is None or self._acceptor.accepts(ending))

    def _emit_reasoning(self, text: str) -> None:
        self._released += len(text)
        self._emit(reasoning=text)

    def _emit_answer(self, text: str) -> None:
        self._released += len(text)
        if self._acceptor:
            self._acceptor.advance(text)
        content, calls = self._calls.feed(text) if self._calls else (text, [])
        self._emit(content, calls=calls)

    def _emit(self, text: str = "", reasoning: str = "", calls: Sequence[CallDelta] = (), last: bool = False) -> None:
        """A token goes out with the end of its text; or last of all, if only its start was let out."""
        tokens = []
        while self._waiting and (
            self._waiting[0][2] <= self._released or (last and self._waiting[0][1] < self._released)
        ):
            tokens.append(self._waiting.popleft()[0])
        if text or reasoning or calls or tokens:
            self.events.append(Delta(self._index, text, reasoning, tuple(calls), tuple(tokens)))

    def _end(self, cause: Cause, last_token: Token | None = None) -> None:
        calls = self._calls
        self._emit(calls.flush() if calls else "", last=True)
        reason = reason_for(cause, calls)
        seconds, self.finished = time.monotonic() - self._started, True
        self.events.append(
            Finish(
                self._index, reason, cause, self.count, self.reasoning_count, seconds, self._stops.matched, last_token
            )
        )
