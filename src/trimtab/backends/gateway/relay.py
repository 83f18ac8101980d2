"""Turning one upstream stream into one choice's events, with the ends and tool calls that the gateway supplies."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from trimtab.apis.upstream import Ending, Piece, broken
from trimtab.backends.gateway.infill import BREAK
from trimtab.backends.gateway.plan import Plan
from trimtab.core.events import Cause, Delta, Event, Finish, Start, Token, reason_for
from trimtab.text.stops import IndentLimit, Patterns, StopMatcher
from trimtab.text.tool_calls import CallDelta, CallParser
from trimtab.text.tools import REQUIRED

_UNCOUNTED = "the upstream did not count the prompt's tokens, so usage leaves them out"


class Relay:
    """`feed` pieces until `done` or the stream's end; then `flush`, and `finish`. `take` has the events so far."""

    def __init__(self, plan: Plan, choice: int) -> None:
        self.closed = False  # The upstream has sent its last event.
        self.prompt_tokens = 0
        self._plan, self._choice, self._events = plan, choice, list[Event]()
        # Plain text that arrives together goes out together, so a busy gateway does less for each token.
        self._text = ""
        self._asked = self._began = time.monotonic()
        self._start: Start | None = None
        self._cached = self._count = self._reasoning_count = 0
        self._ending: Ending | None = None  # Why the upstream ended the text,
        self._cause: Cause | None = None  # and why it ends here, which may be sooner.
        self._last_id: int | None = None
        self._last_token: Token | None = None
        self._waiting: deque[tuple[Token, int, int]] = deque()  # Each token with the span of its text.
        self._received = self._released = 0  # In characters.

        self._markers = StopMatcher(Patterns(plan.markers)) if plan.markers else None
        self._indent = IndentLimit(plan.request.min_indent) if plan.request.min_indent else None
        self._stops = StopMatcher(Patterns(plan.stops), include=plan.knobs.include_stop)
        tools = plan.tools if plan.parses_calls else None
        self._parser = CallParser(tools.functions, parallel=tools.parallel) if tools else None
        self._calls: dict[int, tuple[int, str | None]] = {}  # By the upstream's index: ours, and the id.
        self._call_count = 0

    @property
    def done(self) -> bool:
        """If the upstream has ended the text too, its counts are about to come, and are worth reading."""
        return self.closed or (self._cause is not None and self._ending is None)

    def take(self) -> list[Event]:
        self._add()
        events, self._events = self._events, []
        return events

    def feed(self, piece: Piece) -> None:
        self._ending, self.closed = self._ending or piece.ending, piece.closes
        if self.closed and self._ending is None:
            raise broken("ended before its text did")
        self.prompt_tokens = piece.prompt_tokens or self.prompt_tokens
        self._cached = piece.cached_tokens or self._cached
        self._last_id = self._last_id if piece.last_id is None else piece.last_id
        if self._start is None:
            self._begin(piece)
        if self._plan.request.evaluate_only:
            return
        drawn = len(piece.tokens) or bool(piece.text or piece.reasoning or piece.calls)
        self._count = piece.output_tokens or self._count + drawn
        self._reasoning_count = piece.reasoning_tokens or self._reasoning_count + drawn * bool(piece.reasoning)
        if drawn and self._cause is None:
            self._write(piece)

    def flush(self) -> None:
        """Let out what was held back. Raises if the stream stopped before the text had ended."""
        if self._cause is None and self._ending is None:
            raise broken("was cut off")
        if self._markers and self._cause in (None, "time"):
            self._pass_on(self._markers.flush())
        if self._cause is None:
            self._cause = self._upstream_cause()
            self._released = self._received + 1  # Every token goes out, even one without text.
        text, calls = self._parsed(self._stops.flush())
        self._emit(text + (self._parser.flush() if self._parser else ""), calls=calls, last=True)

    def finish(self) -> None:
        assert self._start is not None and self._cause is not None
        start, cause, tools = self._start, self._cause, self._plan.tools
        reason = reason_for(cause, self._parser)
        if reason == "stop" and self._call_count:
            reason = "tool_calls"
        if reason == "stop" and cause == "end_token" and tools and tools.choice == REQUIRED:
            raise broken("has no tool call, though one was required")
        warnings = start.warnings if self.prompt_tokens else (*start.warnings, _UNCOUNTED)
        counted = replace(start, prompt_tokens=self.prompt_tokens, cached_tokens=self._cached, warnings=warnings)
        counts = self._count, min(self._reasoning_count, self._count), time.monotonic() - self._began
        self._add(Finish(self._choice, reason, cause, *counts, self._stops.matched, self._last_token, counted))

    def _begin(self, piece: Piece) -> None:
        plan, self._began = self._plan, time.monotonic()
        text = plan.sent.prompt if plan.request.echo and isinstance(plan.sent.prompt, str) else ""
        tokens: Sequence[Token] = ()
        if plan.sent.echo:  # The first piece holds the scored prompt, and then the first of the output.
            if not 0 < piece.prompt_tokens <= len(piece.tokens):
                raise broken("does not score the prompt")
            tokens, piece.tokens = piece.tokens[: piece.prompt_tokens], piece.tokens[piece.prompt_tokens :]
            if not text or not piece.text.startswith(text):
                text = piece.text.removesuffix("".join(token.text for token in piece.tokens))
            piece.text = piece.text[len(text) :]
        self._start = Start(
            plan.knobs.seed or 0,
            plan.knobs,
            self.prompt_tokens,
            self._cached,
            self._began - self._asked,
            tuple(plan.warnings),
            prompt=tuple(map(self._trimmed, tokens)),
            prompt_text=text,
        )
        self._events.append(self._start)

    def _trimmed(self, token: Token) -> Token:
        """Some upstreams give at least one alternative, or add the token drawn to them."""
        most = self._plan.knobs.logprobs or 0
        return replace(token, top=token.top[:most]) if len(token.top) > most else token

    def _write(self, piece: Piece) -> None:
        plan = self._plan
        text = piece.text.replace(BREAK, "") if plan.has_breaks else piece.text
        if any(token.special and token.text in plan.markers for token in piece.tokens):
            text = text or piece.tokens[-1].text
        if piece.reasoning or piece.calls:
            tokens = () if text else tuple(map(self._trimmed, piece.tokens))
            if (calls := self._numbered(piece.calls)) or piece.reasoning:
                self._add(Delta(self._choice, "", piece.reasoning, tuple(calls), tokens))
            if not text:
                return
        self._hold(piece.tokens, text)
        self._pass_on(self._markers.feed(text) if self._markers else text)
        if self._cause is None and self._markers and self._markers.matched:
            self._cause = "end_token"
        limit = plan.request.time_limit
        if self._cause is None and limit is not None and "\n" in text and time.monotonic() - self._began > limit:
            self._cause = "time"

    def _hold(self, tokens: Sequence[Token], text: str) -> None:
        """Tokens wait for their text, so that their logprobs leak no part of a stop."""
        position, self._received = self._received, self._received + len(text)
        for place, token in enumerate(tokens, 1):
            end = self._received if place == len(tokens) else min(position + len(token.text), self._received)
            self._waiting.append((self._trimmed(token), position, end))
            position = end

    def _pass_on(self, text: str) -> None:
        long_enough = self._count - self._reasoning_count > self._plan.knobs.min_output_tokens
        text = self._stops.feed(self._indent.feed(text) if self._indent else text, lambda ending: long_enough)
        content, calls = self._parsed(text)
        self._emit(content, calls=calls)
        if self._stops.matched is not None:
            self._cause = "stop_string"
        elif self._indent and self._indent.reached:
            self._cause = "indent"
        elif self._parser and self._parser.done:
            self._cause = "constraint"

    def _parsed(self, text: str) -> tuple[str, Sequence[CallDelta]]:
        self._released += len(text)
        return self._parser.feed(text) if self._parser else (text, ())

    def _emit(self, text: str, calls: Sequence[CallDelta], last: bool = False) -> None:
        tokens, waiting = [], self._waiting
        while waiting and waiting[0][1] < self._released and (last or waiting[0][2] <= self._released):
            tokens.append(waiting.popleft()[0])
        if calls or tokens:
            self._add(Delta(self._choice, text, calls=tuple(calls), tokens=tuple(tokens)))
        else:
            self._text += text

    def _add(self, *events: Event) -> None:
        if self._text:
            self._events.append(Delta(self._choice, self._text))
        self._events += events
        self._text = ""

    def _numbered(self, pieces: Sequence[CallDelta]) -> list[CallDelta]:
        """Calls count from 0, only a call's first piece has its id and name, and a call too many is dropped."""
        numbered, tools = [], self._plan.tools
        for piece in pieces:
            known = self._calls.get(piece.index)
            if known and not (piece.name and piece.id and piece.id != known[1]):
                numbered.append(CallDelta(known[0], piece.arguments))
            elif not piece.name:
                raise broken("has a tool call without a name")
            else:
                self._calls[piece.index] = self._call_count, piece.id
                numbered.append(replace(piece, index=self._call_count, id=piece.id or secrets.token_hex(8)))
                self._call_count += 1
        return [piece for piece in numbered if piece.index == 0 or tools is None or tools.parallel]

    def _upstream_cause(self) -> Cause:
        if self._plan.request.evaluate_only or self._ending == "length":
            return "length"
        if self._waiting and self._waiting[-1][1] == self._received:  # It has no text, so it is the end token.
            self._last_token = self._waiting.pop()[0]
        if self._last_id is not None:
            self._last_token = replace(self._last_token or Token(0, b""), id=self._last_id)
        return "stop_token" if self._last_id in self._plan.knobs.stop_token_ids else self._ending or "end_token"
