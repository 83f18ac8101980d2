"""One choice on its way: which tokens it wants evaluated, and what it does with their logits."""

from __future__ import annotations

from collections.abc import Collection

from trimtab.local.phases import first_phase
from trimtab.local.plan import Plan
from trimtab.local.slots import common_length
from trimtab.local.transcript import Transcript
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler


class Sequence:
    """Give `advance` the logits of the `pending` tokens, until the writer has finished. It knows no engine.

    How its tokens are grouped for evaluation depends on them alone, never on other requests or on logprobs.
    """

    def __init__(self, plan: Plan, choice: int, longest_run: int) -> None:
        self.plan = plan
        self.choice = choice
        self._transcript = Transcript(plan, choice)
        self.writer = self._transcript.writer
        self.tokens = self._transcript.tokens
        self.evaluated = 0  # How many of them the engine holds.
        # Forced tokens are reported against the logits that came before each.
        self.wants_every_row = plan.knobs.logprobs is not None or plan.knobs.trace > 0
        self._longest_run = longest_run
        self._unwritten = 0  # How many of the last tokens the writer lacks,
        self.room_to_take = 0  # and how many the limits allow after those.
        self._phase = first_phase(self._transcript)

    @property
    def pending(self) -> list[int]:
        return self.tokens[self.evaluated :] + self._transcript.forced

    @property
    def sampler(self) -> Sampler:
        """That of the present phase."""
        return self._transcript.sampler

    @property
    def room_to_draft(self) -> int:
        """The logits after a draft's last token give one more."""
        return max(self._phase.room() - len(self._transcript.forced) - 1, 0)

    @property
    def plain_sampler(self) -> Sampler | None:
        """The sampler, if the next token is just its `sample`. Then `take` may stand for `advance`."""
        transcript = self._transcript
        if self._unwritten:  # Nothing has changed since the last draw, which was plain.
            return transcript.sampler
        if self.wants_every_row or transcript.guard or transcript.forced:
            return None
        return transcript.sampler if transcript.sampler.is_plain and self._phase.is_plain() else None

    def fork_sampler(self) -> Sampler:
        """A copy that stands after the pending tokens, for a draft to run ahead with."""
        fork = self.sampler.fork()
        for token in self._transcript.forced:
            fork.accept(token)
        return fork

    def advance(self, rows: Logits, draft: list[int]) -> None:
        """`rows` end with the logits after the last pending token or the prompt, and after each token of the draft.

        For as long as the draft is right, each step gets just the rows that it would get without it.
        """
        self.write_taken()
        start = len(self.tokens) + len(self._transcript.forced)
        first_row = len(rows) - len(draft)
        self._step(rows[:first_row])
        kept = 0
        while kept < len(draft) and self.evaluated == start + kept and not self.writer.finished:
            pending = self.pending
            if pending != draft[kept : kept + len(pending)]:
                if not self.wants_every_row:  # Forced tokens that the draft began need no second evaluation.
                    self.evaluated += common_length(pending, draft[kept:])
                break
            self._step(rows[first_row + kept : first_row + kept + len(pending)])
            kept += len(pending)

    def take(self, tokens: Collection[int]) -> bool:
        """The last is `pending` at once, so its pass need not wait for `write_taken`. Returns whether it may need one.

        Only the last may be an end token. Unless the writer `can_lag`, each must be written before the next draw.
        """
        if not self._unwritten:
            self.room_to_take = self._phase.room()
        self.tokens += tokens
        self.evaluated = len(self.tokens) - 1
        self._unwritten += len(tokens)
        self.room_to_take -= len(tokens)
        return self.room_to_take > 0 and self.tokens[-1] not in self.plan.end_tokens

    def write_taken(self) -> bool:
        """Returns whether that has made more tokens pending."""
        if not self._unwritten:
            return False
        taken = self.tokens[-self._unwritten :]
        self._unwritten = 0
        if self.writer.can_lag and not self.writer.is_end(taken[-1]):
            self.writer.catch_up(taken)
        else:
            for token in taken:
                self.writer.write(Draw(token))
        self._follow_draw()
        return len(self.tokens) + len(self._transcript.forced) > self.evaluated + 1

    def _step(self, rows: Logits) -> None:
        transcript = self._transcript
        if transcript.forced:
            self._accept_forced(rows[-1 - len(transcript.forced) :])
        if self.writer.finished:
            return
        self._phase = self._phase.draw(rows[-1])
        # The last token is new; or a guard has taken back those after it, and needs its logits again.
        self.evaluated = len(self.tokens) - 1
        self._follow_draw()

    def _follow_draw(self) -> None:
        transcript = self._transcript
        self._follow_text()
        self._end_if_due()
        if self.writer.finished:
            return
        self._line_up_forced()
        if transcript.forced and not self.wants_every_row:
            self._accept_forced(None)  # At once, since they may end the text and so need no evaluation.

    def _line_up_forced(self) -> None:
        """The rest of a marker, or else what the constraint dictates. A guard must draw every token itself."""
        transcript = self._transcript
        if not (transcript.forced or transcript.guard):
            transcript.forced = transcript.sampler.forced_tokens()[: self._longest_run - 1]
        if transcript.forced:
            transcript.forced = transcript.forced[: self._phase.room()]

    def _accept_forced(self, rows: Logits | None) -> None:
        for index, token in enumerate(self._transcript.forced):
            if not self.writer.finished:
                self._transcript.accept(token, None if rows is None else rows[index])
                self._follow_text()
        self._transcript.forced = []
        self._end_if_due()

    def _follow_text(self) -> None:
        while not self.writer.finished and (successor := self._phase.successor()):
            self._phase = successor

    def _end_if_due(self) -> None:
        is_complete = self._transcript.sampler.finished
        if is_complete:
            self._transcript.release()
        if is_complete and not self.writer.call_failed:
            self.writer.finish("constraint")
        elif self._phase.room() <= 0:
            self._transcript.release()
            self.writer.finish("length")
