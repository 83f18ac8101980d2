"""The way from generated text to events, which every backend feeds.

    text ─▶ end markers ─▶ reasoning, markup and calls ─▶ indent limit ─▶ suffix ─▶ stop strings ─▶ events

Each step holds back the text that it cannot judge yet, so nothing goes out that would have to be taken back.
Only the answer reaches the last three. A token waits for its text, so that its logprobs give nothing away either.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Sequence

from trimtab.constraints.final_check import Acceptor, reply_fault
from trimtab.core.events import Cause, Delta, Event, Finish, Reason, Start, Token
from trimtab.core.request import Request
from trimtab.knobs import Knobs
from trimtab.text.infill.prompt import Infill
from trimtab.text.replies.parser import AnswerText, ReasoningPart, ReplyParser, ReplyPart
from trimtab.text.stops import IndentLimit, Patterns, StopMatcher, suffix_repeats
from trimtab.text.tools import CallDelta, Toolset

_CUT_OFF: tuple[Cause, ...] = ("length", "indent", "time")


def needs_acceptor(knobs: Knobs) -> bool:
    """Whether a stop could cut constrained text short."""
    return bool(knobs.constraint and (knobs.stop or knobs.stop_at_suffix))


class OutputPipeline:
    """One choice. `write` until it has a `cause`, or `close` it; then `finish`. `take` has the events so far.

    A backend finishes no reply that has a `fault`.
    Under a constraint, a stop string counts only where `acceptor` vouches for the text before it.
    """

    def __init__(
        self,
        choice: int,
        request: Request,
        knobs: Knobs,
        *,
        tools: Toolset | None = None,
        parser: ReplyParser | None = None,
        acceptor: Acceptor | None = None,
        end_markers: Sequence[str] = (),
    ) -> None:
        self.cause: Cause | None = None  # Why the text has ended.
        self.token_count = 0
        self.reasoning_token_count = 0
        self._choice = choice
        self._knobs = knobs
        self._tools = tools
        self._time_limit = request.time_limit
        self._started = time.monotonic()

        self._end_markers = StopMatcher(Patterns(end_markers)) if end_markers else None
        self._parser = parser
        self._indent = IndentLimit(request.min_indent) if request.min_indent else None
        self._repeats = None
        if knobs.stop_at_suffix and isinstance(request.prompt, Infill):
            self._repeats = StopMatcher(Patterns(suffix_repeats(request.prompt.suffix)))
        self._stops = StopMatcher(Patterns(knobs.stop), include=knobs.include_stop)
        self._acceptor = acceptor

        self._answer: list[str] = []
        self._calls: list[CallDelta] = []
        self._events: list[Event] = []
        self._text = ""  # Of the answer, and in no event yet.
        self._waiting: deque[tuple[Token, int, int]] = deque()  # With the start and end of its text.
        self._unsettled_count = 0  # Tokens since the parser last held nothing.
        # Positions in the text that was written, in characters.
        self._received = 0
        self._passed_on = 0  # By the end markers.
        self._settled = 0  # By the parser.
        self._withheld = 0  # Of what is settled, by the later steps.

    @property
    def only_passes_on(self) -> bool:
        """Whether no text could end the reply, or be anything but its answer."""
        watchers = (self._end_markers, self._parser, self._indent, self._repeats, self._knobs.stop)
        return not any(watchers) and self._time_limit is None

    @property
    def in_reasoning(self) -> bool:
        return self._parser is not None and self._parser.in_reasoning

    @property
    def answer_token_count(self) -> int:
        return self.token_count - self.reasoning_token_count

    def restart_clock(self) -> None:
        """For a backend that makes the pipeline before its first token has come."""
        self._started = time.monotonic()

    def count(self, tokens: int = 1, *, reasoning: bool = False) -> None:
        """Call it before `write`, also for tokens that have no text."""
        self.token_count += tokens
        self._unsettled_count += tokens
        if reasoning or self.in_reasoning:
            self.reasoning_token_count += tokens

    def write(self, text: str, tokens: Iterable[tuple[Token, int]] = ()) -> None:
        """`tokens` made the text, each so many characters of it. The last may claim one that is yet to come."""
        start = self._received
        for token, length in tokens:
            self._waiting.append((token, start, start + length))
            start += length
        self._received += len(text)

        self._parse(self._end_markers.feed(text) if self._end_markers else text)
        if self.cause is None and self._end_markers and self._end_markers.matched:
            self.close("end_token")
        if self.cause is None and "\n" in text and self._is_out_of_time():
            self.close("time")
        self._release_tokens()

    def add_parsed(self, reasoning: str, calls: Sequence[CallDelta], tokens: Sequence[Token] = ()) -> None:
        """Reasoning and calls that have been told from the answer already."""
        self._calls += calls
        self._add(Delta(self._choice, "", reasoning, tuple(calls), tuple(tokens)))

    def take_back_textless_token(self) -> Token | None:
        """The last token, if no text has come of it."""
        if self._waiting and self._waiting[-1][1] == self._received:
            return self._waiting.pop()[0]
        return None

    def close(self, cause: Cause) -> None:
        """No more text will come. What was held back goes out, and may yet end the text for another cause."""
        ended_by_marker = self._end_markers is not None and self._end_markers.matched is not None
        if self.cause is None and self._end_markers:
            self._parse(self._end_markers.flush())
        if self.cause is None and self._parser:
            self._route(self._parser.finish(cut_off=cause in _CUT_OFF))
        if self.cause is None:
            self._end_answer(cause)
            if self.cause == cause and not ended_by_marker:
                self._settled = self._received + 1  # Every token goes out, even one without text.
        self._release_tokens()

    @property
    def reason(self) -> Reason:
        if self.cause in _CUT_OFF or (self._parser and self._parser.call_cut_short):
            return "length"
        return "tool_calls" if self._calls else "stop"

    def fault(self) -> str | None:
        """Of a reply that has ended and claims to be whole: how it breaks its schema, or a call breaks its tool's."""
        if self.reason == "length":
            return None
        return reply_fault("".join(self._answer), self._calls, self._knobs.json_schema, self._tools)

    def finish(self, last_token: Token | None = None, start: Start | None = None) -> None:
        assert self.cause is not None
        finish = Finish(
            self._choice,
            self.reason,
            self.cause,
            tokens=self.token_count,
            reasoning_tokens=min(self.reasoning_token_count, self.token_count),
            seconds=time.monotonic() - self._started,
            stop=self._stops.matched,
            last_token=last_token,
            start=start,
        )
        self._add(finish)

    def take(self) -> list[Event]:
        """Plain text that came since the last call is one event, so a busy server does less for each token."""
        self._add()
        events = self._events
        self._events = []
        return events

    def _is_out_of_time(self) -> bool:
        return self._time_limit is not None and time.monotonic() - self._started > self._time_limit

    def _parse(self, text: str) -> None:
        self._passed_on += len(text)
        if self._parser is None:
            self._write_answer(text, self._passed_on)
            return
        was_reasoning = self._parser.in_reasoning
        self._route(self._parser.feed(text))
        if self._parser.in_reasoning and not was_reasoning:
            self.reasoning_token_count += self._unsettled_count  # The tokens of the opening marker belong to it,
        elif was_reasoning and not self._parser.in_reasoning and self._parser.call_ended_reasoning:
            self.reasoning_token_count -= self._unsettled_count  # and those of a call's opener do not.
        if (text and self._parser.settled == self._passed_on) or self._parser.in_reasoning != was_reasoning:
            self._unsettled_count = 0
        if self.cause is None and self._parser.done:
            self._settled = self._received
            self.cause = "constraint"

    def _route(self, parts: list[ReplyPart]) -> None:
        assert self._parser is not None
        for part in parts:
            if isinstance(part, AnswerText):
                self._write_answer(*part)
                if self.cause:
                    return
                continue
            self._flush_stops()  # No stop reaches across a call.
            if isinstance(part, ReasoningPart):
                self.add_parsed(part.text, ())
            else:
                self.add_parsed("", [part])
        self._settled = self._parser.settled

    def _write_answer(self, text: str, end: int) -> None:
        self._settled = end
        self._withheld += len(text)
        if self._indent:
            text = self._indent.feed(text)
        if self._repeats:
            text = self._repeats.feed(text, lambda ending: self._may_stop(self._stops.held + ending))
        self._match_stops(text)
        if self.cause is None and self._repeats and self._repeats.matched:
            self._end_answer("end_token")
        elif self.cause is None and self._indent and self._indent.reached:
            self._end_answer("indent")

    def _match_stops(self, text: str) -> None:
        self._release_text(self._stops.feed(text, self._may_stop))
        if self._stops.matched is not None:
            self.cause = "stop_string"

    def _end_answer(self, cause: Cause) -> None:
        # What is cut off as it follows the suffix word for word is most likely a repeat.
        if self._repeats and cause != "length":
            self._match_stops(self._repeats.flush())
        if self.cause is None:
            self._flush_stops()
            self.cause = cause

    def _may_stop(self, ending: str) -> bool:
        if self.answer_token_count <= self._knobs.min_output_tokens:
            return False
        if self._acceptor:
            return self._acceptor.accepts(ending)
        return not self._knobs.constraint

    def _flush_stops(self) -> None:
        self._release_text(self._stops.flush())

    def _release_text(self, text: str) -> None:
        self._withheld -= len(text)
        self._text += text
        self._answer.append(text)
        if self._acceptor:
            self._acceptor.advance(text)

    def _release_tokens(self) -> None:
        """A token goes out with the end of its text; or last of all, if only its start was let out."""
        released = self._settled - self._withheld
        tokens = []
        while self._waiting:
            token, start, end = self._waiting[0]
            if end > released and not (self.cause and start < released):
                break
            tokens.append(token)
            self._waiting.popleft()
        if not tokens:
            return
        last = self._events[-1] if self._events else None
        if not self._text and isinstance(last, Delta):
            self._events[-1] = Delta(last.choice, last.text, last.reasoning, last.calls, (*last.tokens, *tokens))
        else:
            self._events.append(Delta(self._choice, self._text, tokens=tuple(tokens)))
            self._text = ""

    def _add(self, *events: Event) -> None:
        if self._text:
            self._events.append(Delta(self._choice, self._text))
            self._text = ""
        self._events += events
