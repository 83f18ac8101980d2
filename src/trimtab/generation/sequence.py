"""One choice on its way: what to draw, what to force, when to change stage, and when to end."""

from __future__ import annotations

from collections.abc import Sequence as Rows

from trimtab.generation.phrases import PhraseGuard
from trimtab.generation.plan import Plan
from trimtab.generation.writer import Writer
from trimtab.knobs import Knobs
from trimtab.sampling.grammar import Grammar
from trimtab.sampling.logprobs import Logprobs, raw_logprobs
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
        self._thinking, self._stage_start = False, 0
        self._guard: PhraseGuard | None = None
        self._sampler: Sampler | None = None

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.evaluated :] + self._forced

    @property
    def wants_every_row(self) -> bool:
        """Forced tokens are reported against the logits that came before each."""
        return self.plan.knobs.logprobs is not None or self.plan.knobs.trace > 0

    def advance(self, rows: Rows[Logits]) -> None:
        """`rows` end with the logits after the last pending token, or after the prompt."""
        if self._sampler is None and self._open(rows[-1]):
            return
        self.evaluated = len(self.tokens) + len(self._forced)
        self._accept_forced(rows[-1 - len(self._forced) :])
        if not self.writer.finished:
            self._draw(rows[-1])
        if self._forced and not self.wants_every_row:
            self._accept_forced(())  # At once, since they may end the text and so need no evaluation.

    def _open(self, logits: Logits) -> bool:
        """Choose the first stage. Returns whether that used up the logits."""
        reasoning = self.plan.reasoning
        if reasoning is None or (reasoning.opening and int(logits.argmax()) != reasoning.opening[0]):
            self._begin_answer()
            return False
        self.tokens += reasoning.opening[: self.plan.limit]
        self.writer.begin_reasoning(len(self.tokens))
        self._begin(reasoning.knobs, None, thinking=True)
        self._check_ends()
        return bool(self.tokens)

    def _begin(self, knobs: Knobs, grammar: Grammar | None, *, thinking: bool) -> None:
        plan = self.plan
        self._thinking, self._stage_start = thinking, len(self.tokens)
        self._sampler = Sampler(
            knobs,
            prompt=plan.prompt,
            tokenizer=plan.tokenizer,
            end_tokens=plan.end_tokens,
            choice=self._index,
            output=self.tokens,
            grammar=grammar,
        )
        phrases = knobs.banned_phrases
        self._guard = PhraseGuard(phrases, self._sampler, self.writer.visible) if phrases else None

    def _begin_answer(self) -> None:
        knobs = self.plan.knobs
        # The sampler counts all of the output, and the minimum is for the answer's own text.
        if knobs.min_output_tokens and (uncounted := len(self.tokens) + len(self.plan.taken_back)):
            knobs = knobs.replace(min_output_tokens=knobs.min_output_tokens + uncounted, max_output_tokens=None)
        self._begin(knobs, self.plan.grammar, thinking=False)

    def _draw(self, logits: Logits) -> None:
        assert self._sampler is not None
        if self._must_close():
            self._close(logits)
        elif self._guard:
            taken_back, token = self._guard.draw(logits)
            del self.tokens[len(self.tokens) - taken_back :]
            self.evaluated = min(self.evaluated, len(self.tokens))
            self._append(token, None)
        else:
            draw = self._sampler.draw(logits)
            self._append(draw.token, draw)
        if not (self.writer.finished or self._guard or self._forced):
            self._forced = self._sampler.forced_tokens()[: min(self._longest_run - 1, self._room())]

    def _must_close(self) -> bool:
        budget = self.plan.reasoning.budget if self._thinking and self.plan.reasoning else None
        return budget is not None and len(self.tokens) - self._stage_start >= budget

    def _close(self, logits: Logits) -> None:
        """End the reasoning by writing its marker."""
        assert self.plan.reasoning is not None
        self._release(everything=True)
        self._guard = None
        first, *rest = self.plan.reasoning.closing
        self._accept(first, logits)
        self._forced = rest[: self._room()]

    def _accept_forced(self, rows: Rows[Logits]) -> None:
        forced, self._forced = self._forced, []
        for index, token in enumerate(forced):
            if not self.writer.finished:
                self._accept(token, rows[index] if self.wants_every_row else None)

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
        ends = self.writer.is_end(token) or (not self._thinking and token in self.plan.knobs.stop_token_ids)
        self._release(everything=closed or ends)
        if closed and not self.writer.finished:
            self._begin_answer()
        self._check_ends()

    def _ends_with_close(self) -> bool:
        assert self.plan.reasoning is not None
        close = self.plan.reasoning.close.encode()
        recent = self.tokens[max(self._stage_start, len(self.tokens) - len(close)) :]
        return close in b"".join(self.writer.visible(recent))

    def _release(self, *, everything: bool) -> None:
        for draw in self._guard.release(everything=everything) if self._guard else ():
            if not self.writer.finished:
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
