"""One choice on its way: what to draw, what to force, when to change stage, and when to end."""

from __future__ import annotations

from collections.abc import Sequence as Ids
from enum import Enum, auto
from functools import partial
from typing import NoReturn

from trimtab.constraints.grammar import Grammar
from trimtab.core.events import Finish
from trimtab.errors import RequestError, brief
from trimtab.knobs import Knobs
from trimtab.local.phrases import PhraseGuard, Phrases
from trimtab.local.plan import Plan, ReasoningPlan
from trimtab.local.redraws import SchemaGuard
from trimtab.local.tool_grammar import after_tokens
from trimtab.local.writer import Writer
from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, DrawSnapshot, Sampler
from trimtab.sampling.tables import TokenTables
from trimtab.text.tools import REQUIRED

_MOST_BLANKS = 2  # Tokens that may come before reasoning, or between it and a constrained answer.


class _Phase(Enum):
    """Each has a sampler of its own, but for the first three, which share one."""

    UNDECIDED = auto()  # The model may yet write the marker that opens its reasoning.
    REASONING = auto()
    GAP = auto()  # Between reasoning and a constrained answer.
    ANSWER = auto()
    CALLS = auto()  # The model has opened a call, and a grammar holds it to the end of the reply.
    ARGUMENTS = auto()  # The same for one call's arguments, in a form that is not the model's own.


class Sequence:
    """Give `advance` the logits of the `pending` tokens, until the writer has finished. It knows no engine.

    How its tokens are grouped for evaluation depends on them alone, never on other requests or on logprobs.
    """

    def __init__(self, plan: Plan, index: int, longest_run: int) -> None:
        self.plan = plan
        self.writer = Writer(plan, index)
        self.tokens: list[int] = []  # Generated, and not taken back.
        self.evaluated = 0  # How many of them the engine holds.
        self._index = index
        self._longest_run = longest_run
        self._forced: list[int] = []  # The tokens that come next, whatever the logits say.
        self._phase = _Phase.UNDECIDED
        self._reasoning_start = 0  # How many tokens it took to open the reasoning.
        self._watched_from = 0  # The checks read no token before this: a dropped call, or reasoning under a constraint.
        self._guard: PhraseGuard | SchemaGuard | None = None
        self._sampler: Sampler | None = None

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.evaluated :] + self._forced

    @property
    def wants_every_row(self) -> bool:
        """Forced tokens are reported against the logits that came before each."""
        return self.plan.knobs.logprobs is not None or self.plan.knobs.trace > 0

    @property
    def sampler(self) -> Sampler:
        """That of the present phase."""
        assert self._sampler is not None
        return self._sampler

    @property
    def room_to_draft(self) -> int:
        """The logits after a draft's last token give one more."""
        return max(self._room() - len(self._forced) - 1, 0)

    def fork_sampler(self) -> Sampler:
        """A copy that stands after the pending tokens, for a draft to run ahead with."""
        fork = self.sampler.fork()
        for token in self._forced:
            fork.accept(token)
        return fork

    def mark_evaluated(self, count: int) -> None:
        """The engine already holds so many of the pending tokens, and their logits are not wanted."""
        self.evaluated += count

    def advance(self, rows: Logits) -> None:
        """`rows` end with the logits after the last pending token, or after the prompt."""
        self.evaluated = len(self.tokens) + len(self._forced)
        if self._forced:
            self._accept_forced(rows[-1 - len(self._forced) :])
        if self._sampler is None:
            self._begin_reply()
        if self.plan.optional_calls and self._phase is _Phase.ANSWER:
            self._replace_broken_call(rows[-1])
        if not self.writer.finished:
            self._draw(rows[-1])
        if self._forced and not self.wants_every_row:
            self._accept_forced(None)  # At once, since they may end the text and so need no evaluation.

    def redraw(self, snapshot: DrawSnapshot) -> Draw:
        """In place of `advance`: this plan's draw from a snapshot of another that had the same prompt."""
        reasoning = self.plan.reasoning
        self._replay(snapshot.inherited.tolist())
        if reasoning and snapshot.stage == reasoning.knobs.stage:
            self._begin_reply()
        else:
            self._begin_answer(self.plan.grammar)
            self._follow_reply()
        self._replay(snapshot.output.tolist())
        self._check_reaches()
        assert self._sampler is not None
        return self._sampler.redraw(snapshot)

    def _replay(self, tokens: list[int]) -> None:
        for token in tokens:
            self.tokens.append(token)
            self.writer.write(Draw(token))
            self._notice_reasoning()

    def _check_reaches(self) -> None:
        """Raise if this plan would have ended the text by now."""

        def refuse(part: str, place: str) -> NoReturn:
            raise RequestError(f"the {part} would end before this token, at {place}", code="not_reached")

        if self.writer.finished:
            stop = next(event.stop for event in self.writer.events if isinstance(event, Finish))
            refuse("text", f"the stop {brief(stop)}" if stop else "a token that ends it")
        if self._room() <= 0:
            refuse("text", "the length limit")
        if self._phase is _Phase.REASONING and self._budget_is_spent():
            refuse("reasoning", "its budget")

    # Phases.

    @property
    def _reasoning(self) -> ReasoningPlan:
        assert self.plan.reasoning is not None
        return self.plan.reasoning

    def _begin_reply(self) -> None:
        if self.plan.reasoning is None:
            self._begin_answer(self.plan.grammar)
        else:
            self._begin_sampler(self._reasoning.knobs, self._reasoning.tables, None, None)
            self._notice_reasoning()

    def _begin_answer(self, grammar: Grammar | None, phase: _Phase = _Phase.ANSWER) -> None:
        knobs = self.plan.knobs
        if knobs.min_output_tokens and self.writer.reasoning_count:  # The sampler counts the reasoning too.
            least = knobs.min_output_tokens + self.writer.reasoning_count
            knobs = knobs.replace(min_output_tokens=least, max_output_tokens=None)
        self._phase = phase
        self.writer.begin_answer(enforces_calls=phase is not _Phase.ANSWER)
        self._begin_sampler(knobs, self.plan.tables, grammar, self.plan.phrases)

    def _begin_sampler(
        self, knobs: Knobs, tables: TokenTables, grammar: Grammar | None, phrases: Phrases | None
    ) -> None:
        plan = self.plan
        self._sampler = Sampler(
            knobs,
            prompt=plan.prompt,
            tokenizer=plan.tokenizer,
            end_tokens=plan.end_tokens,
            choice=self._index,
            output=self.tokens,
            grammar=grammar,
            tables=tables,
            remember=partial(plan.snapshots.keep, plan.request.caller) if plan.snapshots else None,
        )
        if grammar and grammar.watchlist:
            self._guard = SchemaGuard(
                plan, grammar.watchlist, self._sampler, self.writer, self.tokens, self._watched_from
            )
        else:
            self._begin_guard(phrases)

    def _begin_guard(self, phrases: Phrases | None) -> None:
        assert self._sampler is not None
        self._guard = PhraseGuard(phrases, self._sampler, self._guarded_text) if phrases else None

    def _guarded_text(self, tokens: list[int]) -> list[bytes]:
        """The token that closes the reasoning is no part of its text."""
        texts = self.writer.visible(tokens)
        if self._phase is not _Phase.REASONING:
            return texts
        return [b"" if text == self._reasoning.close else text for text in texts]

    def _notice_reasoning(self) -> None:
        if self._phase is not _Phase.UNDECIDED or self._sampler is None:
            return
        if self._reasoning.opened or self._text_of(self.tokens).lstrip().startswith(self._reasoning.open):
            self._phase = _Phase.REASONING
            self._reasoning_start = len(self.tokens)
            self._begin_guard(self._reasoning.phrases)

    def _follow_reply(self) -> None:
        """Change the phase, if the text that is written calls for it."""
        self._notice_reasoning()
        if self._phase is _Phase.REASONING and not self.writer.in_reasoning:
            if self.plan.knobs.constraint:
                self._phase = _Phase.GAP
                self._watched_from = len(self.tokens)
                self._guard = None
            else:
                self._begin_answer(self.plan.grammar)
        calls = self.plan.optional_calls
        if calls is None or (opening := self.writer.take_call_opening()) is None or self._phase is not _Phase.ANSWER:
            return
        held = self._guard.held if self._guard else 0
        unread = self.writer.partial_character + self._text_of(self.tokens[len(self.tokens) - held :])
        if entry := calls.enter(opening, unread):
            grammar, ends_reply = entry
            if ends_reply or not self.plan.constrained:  # No free text may follow under a constraint.
                self._release(everything=True)
                self._begin_answer(grammar, _Phase.CALLS if ends_reply else _Phase.ARGUMENTS)

    def _replace_broken_call(self, logits: Logits) -> None:
        """Drop a held call that has failed, or that the model would break off, and have the grammar write it again."""
        writer = self.writer
        holds_phrase = isinstance(self._guard, PhraseGuard) and self._guard.held > 0  # Perhaps the end of a call.
        would_end = (writer.holds_call or holds_phrase) and int(logits.argmax()) in self._ending_tokens()
        if would_end:
            self._release(everything=True)
        if writer.call_failed or (would_end and writer.holds_call):
            assert self.plan.optional_calls is not None
            self._release(everything=True)
            self._watched_from = len(self.tokens)
            self._begin_answer(self.plan.optional_calls.call_to(writer.drop_held_call()), _Phase.CALLS)

    def _text_of(self, tokens: list[int]) -> bytes:
        return b"".join(self.writer.visible(tokens))

    # Drawing.

    def _draw(self, logits: Logits) -> None:
        if self._phase is _Phase.UNDECIDED:
            self._draw_undecided(logits)
        elif self._phase is _Phase.REASONING and self._must_close(logits):
            self._close_reasoning(logits)
        elif self._phase is _Phase.GAP:
            self._draw_in_gap(logits)
        else:
            self._draw_next(logits, self._held_back())

    def _draw_undecided(self, logits: Logits) -> None:
        """The model reasons if it draws the opening marker. Its first draw that strays is made again, as the answer."""
        assert self._sampler is not None
        marker = self._reasoning.open
        written = self._text_of(self.tokens).lstrip()
        draw = self._sampler.draw(logits)
        piece = self._text_of([draw.token])
        text = (written + piece).lstrip()
        may_lead = bool(text) or len(self.tokens) < _MOST_BLANKS
        if piece and may_lead and (marker.startswith(text) or text.startswith(marker)):
            self._append(draw.token, draw, silent=not text and self.plan.constrained)
            self._force(())
            return

        rest = self.plan.tokenizer.encode_markup(marker.removeprefix(written).decode(errors="ignore"))
        grammar = self._grammar_after(self.tokens)
        if self.plan.grammar and grammar is None:  # What is written can begin no answer.
            self._sampler.rewind(1)
            self._write_marker(rest, logits)
            return
        self._begin_answer(grammar)
        # The answer must not take up the marker after all. A mere "<" may begin anything, though.
        is_telling = bool(written) or len(rest) == 1 or rest[0] in self.plan.tokenizer.special
        self._draw_next(logits, [Edit("no_reasoning", rest[:1])] if is_telling and not grammar else ())

    def _draw_in_gap(self, logits: Logits) -> None:
        """A model is trained to leave a blank line after its reasoning, and answers worse if a grammar forbids that."""
        best = int(logits.argmax())
        text = self._text_of([best])
        if text and not text.strip(b"\n") and self.writer.answer_count < _MOST_BLANKS and self._room() > 1:
            self._accept(best, logits, silent=True)
        else:
            self._begin_answer(self.plan.grammar)
            self._draw_next(logits, ())

    def _grammar_after(self, tokens: list[int]) -> Grammar | None:
        """Blank tokens were kept out of the text, so they count only where a call begins with them."""
        grammar = self.plan.grammar
        tools = self.plan.tools
        if grammar is None or not tokens:
            return grammar
        with_blanks = after_tokens(grammar, tokens) if tools and tools.choice == REQUIRED else None
        return with_blanks or after_tokens(grammar, [token for token in tokens if self._text_of([token]).strip()])

    def _draw_next(self, logits: Logits, edits: Ids[Edit]) -> None:
        assert self._sampler is not None
        if self._guard:
            taken_back, token = self._guard.draw(logits, edits)
            del self.tokens[len(self.tokens) - taken_back :]
            if token is None:  # The guard needs the logits after the last token that is left.
                self.evaluated = len(self.tokens) - 1
                return
            self.evaluated = min(self.evaluated, len(self.tokens))
            self._append(token, None)
        else:
            draw = self._sampler.draw(logits, edits=edits)
            self._append(draw.token, draw)
        self._force(())

    def _held_back(self) -> list[Edit]:
        """Nothing may end a call half-way. And the sampler takes the tokens that heal a prompt for output."""
        if self.writer.holds_call:
            return [Edit("open_call", self._ending_tokens())]
        count = self.writer.count + (self._guard.held if self._guard else 0)
        if self.plan.taken_back and count < self.plan.knobs.min_output_tokens:
            return [Edit("min_output_tokens", self._ending_tokens())]
        return []

    def _ending_tokens(self) -> list[int]:
        return [*filter(self.writer.is_end, self.plan.end_tokens), *self.plan.tables.stop_tokens]

    def _budget_is_spent(self) -> bool:
        budget = self._reasoning.budget
        return budget is not None and len(self.tokens) - self._reasoning_start >= budget

    def _must_close(self, logits: Logits) -> bool:
        """When the budget is spent, or the model would end a reply that still owes its answer."""
        return self._budget_is_spent() or (self._reasoning.must_answer and self.writer.is_end(int(logits.argmax())))

    def _close_reasoning(self, logits: Logits) -> None:
        """Write the closing marker, or the rest of it if the model has begun it."""
        self._release(everything=True)
        self._guard = None
        close = self._reasoning.close
        recent = self._recent_text(len(close))
        begun = max(length for length in range(len(close)) if recent.endswith(close[:length]))
        marker = self.plan.tokenizer.encode_markup(close[begun:].decode(errors="ignore"))
        if not begun and not recent.endswith(self._reasoning.before_close.encode()):
            marker = self.plan.tokenizer.encode_exactly(self._reasoning.before_close) + marker
        self._write_marker(marker, logits)

    def _recent_text(self, count: int) -> bytes:
        return self._text_of(self.tokens[max(self._reasoning_start, len(self.tokens) - count) :])

    # Tokens that are not drawn.

    def _write_marker(self, tokens: list[int], logits: Logits) -> None:
        self._accept(tokens[0], logits)
        self._force(tokens[1:])

    def _force(self, tokens: Ids[int]) -> None:
        """After a token: end if it is time, and else line up these, or those that the constraint dictates."""
        self._check_ends()
        assert self._sampler is not None
        if not (tokens or self.writer.finished or self._guard):
            tokens = self._sampler.forced_tokens()[: self._longest_run - 1]
        if tokens and not self.writer.finished:
            self._forced = list(tokens[: self._room()])

    def _accept_forced(self, rows: Logits | None) -> None:
        forced = self._forced
        self._forced = []
        for index, token in enumerate(forced):
            if not self.writer.finished:
                self._accept(token, rows[index] if rows is not None else None)
        self._check_ends()

    def _accept(self, token: int, logits: Logits | None, *, silent: bool = False) -> None:
        assert self._sampler is not None
        if logits is None:
            self._sampler.accept(token)
        self._append(token, Draw(token) if logits is None else self._sampler.force(token, logits), silent=silent)

    # Writing, and ending.

    def _append(self, token: int, draw: Draw | None, *, silent: bool = False) -> None:
        """`draw` is None while the guard holds it."""
        self.tokens.append(token)
        if draw is not None:
            self.writer.write(draw, silent=silent)
        if self._guard:
            self._release(everything=self._ends_phase(token))
        if not self.writer.finished:
            self._follow_reply()

    def _ends_phase(self, token: int) -> bool:
        if self.writer.is_end(token):
            return True
        if self._phase is _Phase.REASONING:
            return self._reasoning.close in self._recent_text(len(self._reasoning.close))
        return token in self.plan.tables.stop_tokens

    def _release(self, *, everything: bool) -> None:
        for draw in self._guard.release(everything=everything) if self._guard else ():
            self.writer.write(draw)

    def _room(self) -> int:
        """How many more tokens the limits allow. Tokens that only rewrite a healed prompt are free."""
        plan = self.plan
        unwritten = self._guard.held if self._guard else 0
        rooms = [plan.limit - self.writer.count - unwritten, plan.room - len(self.tokens)]
        if self._phase not in (_Phase.UNDECIDED, _Phase.REASONING) and plan.knobs.max_output_tokens:
            rooms.append(plan.knobs.max_output_tokens - self.writer.answer_count - unwritten)
        return min(rooms)

    def _check_ends(self) -> None:
        assert self._sampler is not None
        if self.writer.finished:
            return
        if self._phase is _Phase.ARGUMENTS and self._sampler.finished:
            self._release(everything=True)
            self._begin_answer(None)
        if self._sampler.finished:
            self._release(everything=True)
        if self._sampler.finished and not self.writer.call_failed:
            self.writer.finish("constraint")
        elif self._room() <= 0:
            self._release(everything=True)
            self.writer.finish("length")
