"""One choice on its way: what to draw, what to force, when to change stage, and when to end."""

from __future__ import annotations

from collections.abc import Sequence as Ids
from typing import NoReturn

from trimtab.backends.local.phrases import PhraseGuard, Phrases
from trimtab.backends.local.plan import Plan
from trimtab.backends.local.writer import Writer
from trimtab.constraints.grammar import Grammar
from trimtab.core.events import Finish
from trimtab.errors import RequestError, brief
from trimtab.knobs import Knobs
from trimtab.sampling.logprobs import Logprobs, raw_logprobs
from trimtab.sampling.moment import Moment
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler
from trimtab.sampling.trace import Trace


class Sequence:
    """Give `advance` the logits of the `pending` tokens, until the writer has finished. It knows no engine.

    How its tokens are grouped for evaluation depends on them alone, never on other requests or on logprobs.
    """

    def __init__(self, plan: Plan, index: int, longest_run: int) -> None:
        self.plan, self.writer = plan, Writer(plan, index)
        self.tokens: list[int] = []  # Generated, and not taken back.
        self.evaluated = 0  # How many of them the engine holds.
        self._index, self._longest_run = index, longest_run
        self._forced: list[int] = []  # The tokens that come next, whatever the logits say.
        self._thinking, self._opening = False, 0  # The reasoning proper starts after so many tokens.
        self._guard: PhraseGuard | None = None
        self._sampler: Sampler | None = None

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.evaluated :] + self._forced

    @property
    def wants_every_row(self) -> bool:
        """Forced tokens are reported against the logits that came before each."""
        return self.plan.knobs.logprobs is not None or self.plan.knobs.trace > 0

    def advance(self, rows: Logits) -> None:
        """`rows` end with the logits after the last pending token, or after the prompt."""
        self.evaluated = len(self.tokens) + len(self._forced)
        if self._forced:
            self._accept_forced(rows[-1 - len(self._forced) :])
        if self._sampler is None:
            self._open(rows[-1])
        elif not self.writer.finished:
            self._draw(rows[-1])
        if self._forced and not self.wants_every_row:
            self._accept_forced(None)  # At once, since they may end the text and so need no evaluation.

    def redraw(self, moment: Moment) -> Draw:
        """In place of `advance`: the draw that this plan makes at a moment of another, which had the same prompt."""
        self.tokens = moment.inherited.tolist()
        if self.plan.reasoning and moment.stage == self.plan.reasoning.knobs.stage:
            self._begin(self.plan.reasoning.knobs, None, None)
        else:
            self._begin_answer()
        assert self._sampler is not None
        self._check_reaches(moment)
        return self._sampler.redraw(moment)

    def _check_reaches(self, moment: Moment) -> None:
        """Write the text that came before a moment, and raise if this plan would have ended it there or sooner."""

        def refuse(part: str, place: str) -> NoReturn:
            raise RequestError(f"the {part} would end before this token, at {place}", code="not_reached")

        reasoning = self.plan.reasoning
        self.tokens = [*moment.inherited.tolist(), *moment.output.tolist()]
        if reasoning and (moment.stage == reasoning.knobs.stage or len(moment.inherited)):
            self.writer.begin_reasoning(len(reasoning.opening))
        for token in self.tokens:
            self.writer.write(Draw(token))
        if self.writer.finished:
            stop = next(event.stop for event in self.writer.events if isinstance(event, Finish))
            refuse("text", f"the stop {brief(stop)}" if stop else "a token that ends it")
        if self._room() <= 0:
            refuse("text", "the length limit")
        if reasoning and reasoning.budget is not None:
            spent = self.writer.reasoning_count - len(reasoning.opening)
            if moment.stage == reasoning.knobs.stage and spent >= reasoning.budget:
                refuse("reasoning", "its budget")

    def _open(self, logits: Logits) -> None:
        """Where the prompt leaves it open, the model reasons if its first draw begins the marker."""
        reasoning = self.plan.reasoning
        if reasoning is None:
            self._begin_answer()
            self._draw(logits)
            return
        sampler, opening = self._begin(reasoning.knobs, None, reasoning.phrases), reasoning.opening
        first = sampler.draw(logits) if opening else None
        if first and first.token != opening[0]:
            self._begin_answer()
            self._draw(logits, banned=opening if len(opening) == 1 else ())
            return
        self._thinking, self._opening = True, len(opening)
        self.writer.begin_reasoning(len(opening))
        if first:
            self._append(first.token, first)
            self._force(opening[1:])
        else:
            self._draw(logits)

    def _begin(self, knobs: Knobs, grammar: Grammar | None, phrases: Phrases | None) -> Sampler:
        plan = self.plan
        self._sampler = Sampler(
            knobs,
            prompt=plan.prompt,
            tokenizer=plan.tokenizer,
            end_tokens=plan.end_tokens,
            choice=self._index,
            output=self.tokens,
            grammar=grammar,
            remember=plan.moments.keep if plan.moments else None,
        )
        self._guard = PhraseGuard(phrases, self._sampler, self._guarded_text) if phrases else None
        return self._sampler

    def _begin_answer(self) -> None:
        plan, knobs = self.plan, self.plan.knobs
        if knobs.min_output_tokens and self.tokens:  # The sampler counts the reasoning too.
            knobs = knobs.replace(min_output_tokens=knobs.min_output_tokens + len(self.tokens), max_output_tokens=None)
        self._thinking = False
        self._begin(knobs, plan.grammar, plan.phrases)

    def _guarded_text(self, tokens: list[int]) -> list[bytes]:
        """The token that closes the reasoning is no part of its text."""
        closing = self.plan.reasoning.closing if self._thinking and self.plan.reasoning else None
        texts = self.writer.visible(tokens)
        return [b"" if [token] == closing else text for token, text in zip(tokens, texts, strict=True)]

    def _draw(self, logits: Logits, banned: Ids[int] = ()) -> None:
        assert self._sampler is not None
        if self._thinking and self._must_close(logits):
            self._close(logits)
            return
        if self.plan.taken_back:
            banned = self._held_back()
        if self._guard:
            taken_back, token = self._guard.draw(logits, banned)
            del self.tokens[len(self.tokens) - taken_back :]
            self.evaluated = min(self.evaluated, len(self.tokens))
            self._append(token, None)
        else:
            draw = self._sampler.draw(logits, banned=banned)
            self._append(draw.token, draw)
        self._force(())

    def _held_back(self) -> list[int]:
        """The sampler counts the tokens that heal a prompt towards the minimum length, but they are not output."""
        knobs = self.plan.knobs
        if self.writer.count + (self._guard.held if self._guard else 0) >= knobs.min_output_tokens:
            return []
        return [*filter(self.writer.is_end, self.plan.end_tokens), *knobs.stop_token_ids]

    def _force(self, tokens: Ids[int]) -> None:
        """After a token: end if it is time, and else line up these, or those that the constraint dictates."""
        assert self._sampler is not None
        self._check_ends()
        if not (tokens or self.writer.finished or self._guard):
            tokens = self._sampler.forced_tokens()[: self._longest_run - 1]
        if tokens and not self.writer.finished:
            self._forced = list(tokens[: self._room()])

    def _must_close(self, logits: Logits) -> bool:
        """When the budget is spent, or the model would end a reply that still owes its answer."""
        reasoning = self.plan.reasoning
        assert reasoning is not None
        spent = reasoning.budget is not None and len(self.tokens) - self._opening >= reasoning.budget
        return spent or (reasoning.must_answer and self.writer.is_end(int(logits.argmax())))

    def _close(self, logits: Logits) -> None:
        """End the reasoning by writing its marker."""
        assert self.plan.reasoning is not None
        self._release(everything=True)
        self._guard = None
        first, *rest = self.plan.reasoning.closing
        self._accept(first, logits)
        self._force(rest)

    def _accept_forced(self, rows: Logits | None) -> None:
        forced, self._forced = self._forced, []
        for index, token in enumerate(forced):
            if not self.writer.finished:
                self._accept(token, rows[index] if rows is not None else None)
        self._check_ends()

    def _accept(self, token: int, logits: Logits | None) -> None:
        assert self._sampler is not None
        knobs = self.plan.knobs
        scores: Logprobs | None = None
        trace: Trace | None = None
        if logits is not None and knobs.logprobs is not None:
            certain = Logprobs(0.0, ((token, 0.0),)[: knobs.logprobs])
            scores = raw_logprobs(logits, token, knobs.logprobs) if knobs.logprobs_mode == "raw" else certain
        if logits is not None and knobs.trace:
            trace = self._sampler.trace(logits, knobs.trace)
        self._sampler.accept(token)
        self._append(token, Draw(token, scores, trace))

    def _append(self, token: int, draw: Draw | None) -> None:
        """`draw` is None while the guard holds it."""
        self.tokens.append(token)
        if draw is not None:
            self.writer.write(draw)
        closed = self._thinking and self._ends_with_close()
        if self._guard:
            ends = self.writer.is_end(token) or (not self._thinking and token in self.plan.knobs.stop_token_ids)
            self._release(everything=closed or ends)
        if closed and not self.writer.finished:
            self._begin_answer()

    def _ends_with_close(self) -> bool:
        assert self.plan.reasoning is not None
        close = self.plan.reasoning.close.encode()
        recent = self.tokens[max(self._opening, len(self.tokens) - len(close)) :]
        return close in b"".join(self.writer.visible(recent))

    def _release(self, *, everything: bool) -> None:
        for draw in self._guard.release(everything=everything) if self._guard else ():
            self.writer.write(draw)

    def _room(self) -> int:
        """How many more tokens the limits allow. Tokens that only rewrite a healed prompt are free."""
        plan, unwritten = self.plan, self._guard.held if self._guard else 0
        rooms = [plan.limit - self.writer.count - unwritten, plan.room - len(self.tokens)]
        if not self._thinking and plan.knobs.max_output_tokens:
            rooms.append(plan.knobs.max_output_tokens - self.writer.answer_count - unwritten)
        return min(rooms)

    def _check_ends(self) -> None:
        assert self._sampler is not None
        if not self.writer.finished and (self._sampler.finished or self._room() <= 0):
            self._release(everything=True)
            self.writer.finish("constraint" if self._sampler.finished else "length")
