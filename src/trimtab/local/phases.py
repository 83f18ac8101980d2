"""The phases of a reply, in the order in which it goes through them. It may skip any.

    Undecided ─▶ Reasoning ─▶ Gap ─▶ Answer ─▶ Calls
                                       ⇅
                                   Arguments

The first three share the reasoning's sampler. Each of the others begins one of its own.
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from trimtab.constraints.grammar import Grammar
from trimtab.core.stages import stage_begun_by
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.local.phrases import PhraseGuard
from trimtab.local.plan import ReasoningPlan
from trimtab.local.schema_guard import SchemaGuard
from trimtab.local.tool_grammar import OptionalCalls, after_tokens
from trimtab.local.transcript import Transcript
from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.text.tools import REQUIRED

_MOST_BLANKS = 2  # Tokens that may come before reasoning, or between it and a constrained answer.


def first_phase(transcript: Transcript) -> Phase:
    reasoning = transcript.plan.reasoning
    if reasoning is None:
        return Answer(transcript, transcript.plan.grammar)
    transcript.begin_sampler(reasoning.knobs, reasoning.tables)
    return Reasoning(transcript, reasoning) if reasoning.opened else Undecided(transcript, reasoning)


class Phase(ABC):
    """It ends when it is given logits that call for another phase, or when the text that is written does."""

    counts_as_answer = True

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._plan = transcript.plan
        self._writer = transcript.writer
        self._output = transcript.writer.output

    @abstractmethod
    def draw(self, logits: Logits) -> Phase:
        """Add the next token, or have a later phase add it. Returns the phase that did."""

    def is_plain(self) -> bool:
        """Whether `draw` would only have the transcript draw, whatever the logits."""
        return False

    def successor(self) -> Phase | None:
        """The next phase, if the text has come to it."""
        return None

    def room(self) -> int:
        """How many more tokens the limits allow. Tokens that only rewrite a healed prompt are free."""
        plan = self._plan
        held = self._transcript.held
        room = min(plan.limit - self._output.token_count - held, plan.room - len(self._transcript.tokens))
        if self.counts_as_answer and plan.knobs.max_output_tokens:
            return min(room, plan.knobs.max_output_tokens - self._output.answer_token_count - held)
        return room


class Undecided(Phase):
    """The model reasons if it draws the opening marker. Its first draw that strays is made again, as the answer."""

    counts_as_answer = False

    def __init__(self, transcript: Transcript, reasoning: ReasoningPlan) -> None:
        super().__init__(transcript)
        self._reasoning = reasoning

    def draw(self, logits: Logits) -> Phase:
        transcript = self._transcript
        written = transcript.text_of(transcript.tokens).lstrip()
        draw = transcript.sampler.draw(logits)
        piece = transcript.text_of([draw.token])
        is_blank = not (written + piece).strip()
        may_lead = piece and not (is_blank and len(transcript.tokens) >= _MOST_BLANKS)
        if may_lead and stage_begun_by(written + piece, self._reasoning.open) != ANSWER:
            transcript.append(draw, silent=is_blank and self._plan.constrained)
            return self
        return self._draw_again(logits, written)

    def successor(self) -> Phase | None:
        stage = stage_begun_by(self._transcript.text_of(self._transcript.tokens), self._reasoning.open)
        return Reasoning(self._transcript, self._reasoning) if stage == REASONING else None

    def _draw_again(self, logits: Logits, written: bytes) -> Phase:
        transcript = self._transcript
        tokenizer = self._plan.tokenizer
        rest = tokenizer.encode_markup(self._reasoning.open.removeprefix(written).decode(errors="ignore"))
        grammar = self._grammar_after(transcript.tokens)
        if self._plan.grammar and grammar is None:  # What is written can begin no answer.
            transcript.sampler.rewind(1)
            transcript.force(rest, logits)
            return self
        answer = Answer(transcript, grammar)
        # The answer must not take up the marker after all. A mere "<" may begin anything, though.
        is_telling = bool(written) or len(rest) == 1 or rest[0] in tokenizer.special
        transcript.draw(logits, [Edit("no_reasoning", rest[:1])] if is_telling and not grammar else ())
        return answer

    def _grammar_after(self, tokens: list[int]) -> Grammar | None:
        """Blank tokens were kept out of the text, so they count only where a call begins with them."""
        grammar = self._plan.grammar
        tools = self._plan.tools
        if grammar is None or not tokens:
            return grammar
        with_blanks = after_tokens(grammar, tokens) if tools and tools.choice == REQUIRED else None
        shown = [token for token in tokens if self._transcript.text_of([token]).strip()]
        return with_blanks or after_tokens(grammar, shown)


class Reasoning(Phase):
    """Until the model closes it, or it is closed for the model."""

    counts_as_answer = False

    def __init__(self, transcript: Transcript, reasoning: ReasoningPlan) -> None:
        super().__init__(transcript)
        self._reasoning = reasoning
        self._start = len(transcript.tokens)
        if reasoning.phrases:
            transcript.guard = PhraseGuard(reasoning.phrases, transcript.sampler, transcript.tokens, self._visible)

    @property
    def budget_is_spent(self) -> bool:
        budget = self._reasoning.budget
        return budget is not None and len(self._transcript.tokens) - self._start >= budget

    def draw(self, logits: Logits) -> Phase:
        transcript = self._transcript
        if self.budget_is_spent or (self._reasoning.must_answer and self._writer.is_end(int(logits.argmax()))):
            transcript.release()
            transcript.guard = None
            transcript.force(self._closing_tokens(), logits)
        else:
            transcript.draw(logits)
            if transcript.held and self._reasoning.close in self._ending():
                transcript.release()
        return self

    def is_plain(self) -> bool:
        return not (self.budget_is_spent or self._reasoning.must_answer)

    def successor(self) -> Phase | None:
        if self._output.in_reasoning:
            return None
        return Gap(self._transcript) if self._plan.knobs.constraint else Answer(self._transcript, self._plan.grammar)

    def _visible(self, tokens: list[int]) -> list[bytes]:
        """The token that closes the reasoning is no part of its text."""
        return [b"" if text == self._reasoning.close else text for text in self._writer.visible(tokens)]

    def _ending(self) -> bytes:
        """Enough of the reasoning's end to hold the closing marker."""
        tokens = self._transcript.tokens
        return self._transcript.text_of(tokens[max(self._start, len(tokens) - len(self._reasoning.close)) :])

    def _closing_tokens(self) -> list[int]:
        """The closing marker, or the rest of it if the model has begun it."""
        tokenizer = self._plan.tokenizer
        close = self._reasoning.close
        ending = self._ending()
        begun = max(length for length in range(len(close)) if ending.endswith(close[:length]))
        marker = tokenizer.encode_markup(close[begun:].decode(errors="ignore"))
        if begun or ending.endswith(self._reasoning.before_close.encode()):
            return marker
        return tokenizer.encode_exactly(self._reasoning.before_close) + marker


class Gap(Phase):
    """A model is trained to leave a blank line after its reasoning, and answers worse if a constraint forbids that."""

    def __init__(self, transcript: Transcript) -> None:
        super().__init__(transcript)
        transcript.watched_from = len(transcript.tokens)
        transcript.guard = None

    def draw(self, logits: Logits) -> Phase:
        best = int(logits.argmax())
        text = self._transcript.text_of([best])
        if text and not text.strip(b"\n") and self._output.answer_token_count < _MOST_BLANKS and self.room() > 1:
            self._transcript.accept(best, logits, silent=True)
            return self
        return Answer(self._transcript, self._plan.grammar).draw(logits)


class _Answering(Phase):
    """Any phase that draws with the answer's knobs."""

    enforces_calls = True

    def __init__(self, transcript: Transcript, grammar: Grammar | None) -> None:
        super().__init__(transcript)
        knobs = self._plan.knobs
        if knobs.min_output_tokens and self._output.reasoning_token_count:  # The sampler counts the reasoning too.
            least = knobs.min_output_tokens + self._output.reasoning_token_count
            knobs = knobs.replace(min_output_tokens=least, max_output_tokens=None)
        self._writer.begin_answer(enforces_calls=self.enforces_calls)
        transcript.begin_sampler(knobs, self._plan.tables, grammar)
        if grammar and grammar.watchlist:
            transcript.guard = SchemaGuard(grammar.watchlist, transcript)
        elif phrases := self._plan.phrases:
            transcript.guard = PhraseGuard(phrases, transcript.sampler, transcript.tokens, self._writer.visible)

    def draw(self, logits: Logits) -> Phase:
        if not self._writer.finished:  # By what the phase before released.
            self._transcript.draw(logits, self._edits())
        return self

    def is_plain(self) -> bool:
        return not (self._edits() or self._writer.call_failed)

    def _edits(self) -> list[Edit]:
        """Nothing may end a call half-way. And the sampler takes the tokens that heal a prompt for output."""
        if self._writer.holds_call:
            return [Edit("open_call", self._ending_tokens())]
        plan = self._plan
        if plan.taken_back and self._output.token_count + self._transcript.held < plan.knobs.min_output_tokens:
            return [Edit("min_output_tokens", self._ending_tokens())]
        return []

    def _ending_tokens(self) -> list[int]:
        return [*filter(self._writer.is_end, self._plan.end_tokens), *self._plan.tables.stop_tokens]


class Answer(_Answering):
    """Free, or held to the plan's grammar. Where calls are optional, it lasts until the model opens one."""

    enforces_calls = False

    def draw(self, logits: Logits) -> Phase:
        calls = self._plan.optional_calls
        if calls and self._has_broken_call(logits):
            return self._call_again(calls).draw(logits)
        return super().draw(logits)

    def successor(self) -> Phase | None:
        calls = self._plan.optional_calls
        if calls is None or (opening := self._writer.take_call_opening()) is None:
            return None
        transcript = self._transcript
        held_text = transcript.text_of(transcript.tokens[len(transcript.tokens) - transcript.held :])
        entry = calls.enter(opening, self._writer.partial_character + held_text)
        if entry is None:
            return None
        grammar, ends_reply = entry
        if self._plan.constrained and not ends_reply:  # No free text may follow under a constraint.
            return None
        transcript.release()
        return Calls(transcript, grammar) if ends_reply else Arguments(transcript, grammar)

    def _has_broken_call(self, logits: Logits) -> bool:
        """Whether a call that no grammar enforces has failed, or the model would break it off."""
        writer = self._writer
        guard = self._transcript.guard
        holds_phrase = isinstance(guard, PhraseGuard) and guard.held > 0  # Perhaps the end of a call.
        would_end = (writer.holds_call or holds_phrase) and int(logits.argmax()) in self._ending_tokens()
        if would_end:
            self._transcript.release()
        return writer.call_failed or (would_end and writer.holds_call)

    def _call_again(self, calls: OptionalCalls) -> Phase:
        """Drop the held call, and have the grammar write one to the same tool."""
        transcript = self._transcript
        transcript.release()
        transcript.watched_from = len(transcript.tokens)
        return Calls(transcript, calls.call_to(self._writer.drop_held_call()))


class Calls(_Answering):
    """The model has opened a call, and a grammar holds it to the end of the reply."""


class Arguments(_Answering):
    """A grammar holds only one call's arguments, since the call is not in the model's own form."""

    def successor(self) -> Phase | None:
        self._writer.take_call_opening()  # One within these arguments must not reach the answer.
        if not self._transcript.sampler.finished:
            return None
        self._transcript.release()
        return Answer(self._transcript, None)
