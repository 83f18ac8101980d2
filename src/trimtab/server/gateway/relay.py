"""Feeding one upstream stream to the output pipeline, as one choice."""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from trimtab.apis.upstream import Ending, UpstreamEvent, broken
from trimtab.constraints.final_check import Acceptor
from trimtab.core.events import Cause, Event, Start, Token
from trimtab.core.output import OutputPipeline
from trimtab.errors import UpstreamError
from trimtab.knobs import Knobs
from trimtab.server.gateway.counts import WARNINGS, Counts
from trimtab.server.gateway.failures import TOO_LONG
from trimtab.server.gateway.infill import BREAK
from trimtab.server.gateway.plan import UpstreamPlan
from trimtab.text.replies.parser import ReplyParser
from trimtab.text.tools import CallDelta


class Relay:
    """`feed` pieces until `done` or the stream's end; then `flush`, `check` and `finish`. `take` has the events so far.

    `knobs` are those to report.
    """

    def __init__(self, plan: UpstreamPlan, choice: int, knobs: Knobs) -> None:
        self.closed = False  # The upstream has sent its last event.
        self._plan = plan
        self._choice = choice
        self._knobs = knobs
        self._asked = time.monotonic()
        self._start: Start | None = None
        self._start_is_taken = False
        self._acceptor = Acceptor(plan.grammar) if plan.grammar else None
        self._output = self._new_pipeline()
        self.counts = Counts(self._output)
        self._ending: Ending | None = None  # Why the upstream ended the text. The pipeline may end it sooner.
        self._last_id: int | None = None
        self._last_token: Token | None = None
        self._unsent_ending = plan.unsent_ending  # What the upstream has not yet written again.
        self._calls: dict[int, tuple[int, str | None]] = {}  # By the upstream's index: ours, and the id.
        self._call_count = 0
        self._calls_without_arguments: set[int] = set()

    @property
    def done(self) -> bool:
        """If the upstream has ended the text too, its counts are about to come, and are worth reading."""
        return self.closed or (self._output.cause is not None and self._ending is None)

    def take(self) -> list[Event]:
        events = self._output.take()
        if self._start and not self._start_is_taken:
            self._start_is_taken = True
            return [self._start, *events]
        return events

    def feed(self, piece: UpstreamEvent) -> None:
        self._ending = self._ending or piece.ending
        self.closed = piece.closes
        if self.closed and self._ending is None:
            raise broken("ended before its text did")
        if self._plan.hides_cached_count:
            piece.cached_tokens = None
        self.counts.read_prompt(piece)
        is_full = self._plan.full_at and piece.prompt_tokens + piece.output_tokens >= self._plan.full_at
        if piece.was_cut and not is_full:
            raise UpstreamError("the upstream cut the prompt to fit its context", TOO_LONG, 400)
        if piece.last_id is not None:
            self._last_id = piece.last_id
        if self._start is None:
            self._begin(piece)
        if self._plan.request.evaluate_only:
            return
        self.counts.read_output(piece)
        if self._output.cause is None:
            self._write(piece)
        if is_full and self._output.cause is None and self._ending is None:
            self._output.close("length")

    def flush(self) -> None:
        """Let out what was held back. Raises if the stream stopped before the text had ended."""
        if self._output.cause is not None:
            return
        if self._ending is None:
            raise broken("was cut off")
        if self._calls_without_arguments and self._ending != "length":  # Anthropic sends no text for {}.
            self._output.add_parsed("", [CallDelta(index, "{}") for index in sorted(self._calls_without_arguments)], ())
        self._output.close(self._upstream_cause())

    def check(self) -> None:
        """Raise unless the reply is what was asked for. Under a constraint or with calls, this may be slow."""
        output = self._output
        if fault := output.fault():
            raise broken(f"is not what was asked for: {fault}")
        knobs = self._plan.knobs
        # The grammar of a schema lays JSON out in one way, and an upstream in another.
        if self._acceptor and knobs.json_schema is None and output.reason == "stop" and not self._acceptor.accepts(""):
            raise broken(f"is not what was asked for: the answer fails its {knobs.spelling(str(knobs.constraint))}")

    def finish(self) -> None:
        plan = self._plan
        assert self._start is not None
        if plan.request.evaluate_only and not (plan.request.echo or self.counts.prompt):
            raise broken("does not count the prompt's tokens")
        plan.uncounted |= self.counts.missing | ({"prediction"} if plan.request.prediction else set())
        start = replace(
            self._start,
            prompt_tokens=self.counts.prompt,
            cached_tokens=self.counts.cached or 0,
            warnings=(*plan.warnings, *(WARNINGS[count] for count in WARNINGS if count in plan.uncounted)),
            uncounted=frozenset(plan.uncounted),
        )
        self._output.finish(self._last_token, start)

    def _new_pipeline(self) -> OutputPipeline:
        plan = self._plan
        parser = None
        if plan.reply_format:
            parser = ReplyParser(plan.reply_format, plan.tools if plan.parses_calls else None)
        return OutputPipeline(
            self._choice,
            plan.request,
            plan.knobs,
            tools=plan.tools,
            parser=parser,
            acceptor=self._acceptor,
            end_markers=plan.markers,
        )

    def _begin(self, piece: UpstreamEvent) -> None:
        plan = self._plan
        self._output.restart_clock()
        text = plan.sent.prompt if plan.request.echo and isinstance(plan.sent.prompt, str) else ""
        tokens: Sequence[Token] = ()
        if plan.sent.echo:  # The first piece holds the scored prompt, and then the first of the output.
            if not 0 < piece.prompt_tokens <= len(piece.tokens):
                raise broken("does not score the prompt")
            tokens = piece.tokens[: piece.prompt_tokens]
            piece.tokens = piece.tokens[piece.prompt_tokens :]
            if not text or not piece.text.startswith(text):
                text = piece.text.removesuffix("".join(token.text for token in piece.tokens))
            piece.text = piece.text[len(text) :]
        date = piece.template_date
        self._start = Start(
            seed=self._knobs.seed,
            knobs=self._knobs.replace(template_date=date) if date else self._knobs,
            prompt_tokens=self.counts.prompt,
            cached_tokens=self.counts.cached or 0,
            upstream_fingerprint=piece.fingerprint,
            seconds=time.monotonic() - self._asked,
            warnings=tuple(plan.warnings),
            prompt=tuple(map(self._trimmed, tokens)),
            prompt_text=text,
        )

    def _trimmed(self, token: Token) -> Token:
        """Some upstreams give at least one alternative, or add the token drawn to them."""
        most = self._plan.knobs.logprobs or 0
        return replace(token, top=token.top[:most]) if len(token.top) > most else token

    def _write(self, piece: UpstreamEvent) -> None:
        plan = self._plan
        text = piece.text.replace(BREAK, "") if plan.has_breaks else piece.text
        while text and text[0] == self._unsent_ending[:1]:
            text = text[1:]
            self._unsent_ending = self._unsent_ending[1:]
        if text:
            self._unsent_ending = ""
        if any(token.special and token.text in plan.markers for token in piece.tokens):
            text = text or piece.tokens[-1].text
        if piece.reasoning or piece.calls:
            tokens = () if text else tuple(map(self._trimmed, piece.tokens))
            if (calls := self._numbered(piece.calls)) or piece.reasoning:
                self._output.add_parsed(piece.reasoning, calls, tokens)
        if text or (piece.tokens and not (piece.reasoning or piece.calls)):
            self._output.write(text, self._with_lengths(piece.tokens, text))

    def _with_lengths(self, tokens: Sequence[Token], text: str) -> list[tuple[Token, int]]:
        """How much of the text each token made. An upstream may hold text back, so the last waits for more."""
        if not tokens:
            return []
        lengths = []
        left = len(text)
        for token in tokens[:-1]:
            lengths.append(min(len(token.text), left))
            left -= lengths[-1]
        return list(zip(map(self._trimmed, tokens), [*lengths, max(left, 1)], strict=False))

    def _numbered(self, pieces: Sequence[CallDelta]) -> list[CallDelta]:
        """Calls count from 0, only a call's first piece has its id and name, and a call too many is dropped."""
        numbered = []
        tools = self._plan.tools
        for piece in pieces:
            known = self._calls.get(piece.index)
            if known and not (piece.name and piece.id and piece.id != known[1]):
                numbered.append(CallDelta(known[0], piece.arguments))
            elif not piece.name:
                raise broken("has a tool call without a name")
            elif tools is None:
                raise broken("has a tool call, though no tool was offered")
            else:
                self._calls[piece.index] = self._call_count, piece.id
                name = self._plan.own_names.get(piece.name, piece.name)
                numbered.append(CallDelta(self._call_count, piece.arguments, piece.id or secrets.token_hex(8), name))
                self._call_count += 1
        kept = [piece for piece in numbered if piece.index == 0 or tools is None or tools.parallel]
        self._calls_without_arguments |= {piece.index for piece in kept if piece.name}
        self._calls_without_arguments -= {piece.index for piece in kept if piece.arguments}
        return kept

    def _upstream_cause(self) -> Cause:
        if self._plan.request.evaluate_only or self._ending == "length":
            return "length"
        self._last_token = self._output.take_back_textless_token()  # Having no text, it is the end token.
        if self._last_id is not None:
            self._last_token = replace(self._last_token or Token(0, b""), id=self._last_id)
        return "stop_token" if self._last_id in self._plan.knobs.stop_token_ids else self._ending or "end_token"
