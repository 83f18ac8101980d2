"""One choice of a job, in one slot: it prefills what the slot lacks of the prompt, and then decodes.

A slot may lose tokens to a full pool, or to a rewind that its engine cannot make. Those are prefilled again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import cast

from trimtab.core.events import Event, Finish
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.drafts.speculation import Speculation
from trimtab.local.engines.protocol import Run
from trimtab.local.engines.vision import PreparedPicture
from trimtab.local.job import Job
from trimtab.local.sequence import Sequence
from trimtab.local.slots import Slot, Slots
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Sampler


class Task:
    def __init__(self, job: Job, slots: Slots, drafter: Drafter) -> None:
        self.job = job
        self.plan = job.plan
        self.slot = slots.take(job.plan, job.reusable)
        self.decoding: Speculation | None = None  # Once the prompt is done.
        self.finished = False
        self.retired = False  # It has given up its slot.
        self._index = job.begin_choice(cached=self.slot.length)
        self._slots = slots
        self._drafter = drafter
        self._events: list[Event] = []
        self._advances = False  # Whether the logits of its latest run are those that its sequence waits for.

    @property
    def length(self) -> int:
        """How many tokens the slot must hold before the choice can decode."""
        return len(self.plan.prompt) + (self.decoding.sequence.evaluated if self.decoding else 0)

    @property
    def lacking(self) -> int:
        return self.length - len(self.slot.tokens)

    @property
    def awaited_picture(self) -> PreparedPicture | None:
        """The one that the prompt has come to, until it is encoded."""
        placed = self.plan.tile_at(self.slot.length)
        return placed.picture if placed and not placed.picture.embeddings.done() else None

    @property
    def needs_whole_chunk(self) -> bool:
        """Whether its logits would change if its next chunk were cut."""
        placed = self.plan.tile_at(self.slot.length)
        return self.plan.isolated or bool(placed and placed.tile.whole)

    @property
    def generated(self) -> int:
        return len(self.decoding.sequence.tokens) if self.decoding else 0

    @property
    def can_lag(self) -> bool:
        return self.decoding is not None and self.decoding.sequence.writer.can_lag

    @property
    def plain_sampler(self) -> Sampler | None:
        """The sampler, if its `sample` is all that the logits of the latest run are for."""
        decoding = self.decoding
        if decoding is None or not self._advances or decoding.draft or self.finished:
            return None
        return decoding.sequence.plain_sampler

    @property
    def uneventful_passes(self) -> int:
        """After a `take`: how many plain draws can follow before a checkpoint is due, or the reply's last."""
        assert self.decoding is not None
        checkpoints = [length - self.slot.length for length in self.slot.planned_checkpoints[:1]]
        return min([self.decoding.sequence.room_to_take - 1, *checkpoints])

    def rewind(self) -> None:
        """Drop a wrong draft, or tokens that were taken back."""
        if self.lacking < 0:
            self._slots.rewind(self.slot, self.plan, self.length)

    def catch_up(self, coming: Iterable[Slot]) -> bool:
        """Returns whether to prefill now. `coming` are the other slots, as this step will leave them."""
        self._slots.save_if_due(self.slot)
        if self.job.prompt_logits is not None:
            return not self.awaited_picture
        held = self.slot.length
        ready = self._slots.catch_up(self.slot, self.plan, self.job.reusable, coming)
        self.job.cached = max(min(self.job.cached, held) + self.slot.length - held, 0)
        return ready and not self.awaited_picture

    def prefill_run(self, size: int) -> Run:
        self._advances = False
        start = self.slot.length
        outputs = size if self.job.scoring else 1
        text = self.plan.prompt + self.decoding.sequence.tokens if self.decoding else self.plan.prompt
        return Run(
            self.slot.index,
            start,
            text[start : start + size],
            outputs,
            self.plan.tile_at(start),
            self.plan.request.adapter,
        )

    def decode_run(self) -> Run:
        assert self.decoding is not None
        self._advances = True
        slot = self.slot
        sequence = self.decoding.sequence
        draft = self.decoding.draft
        self._slots.save_if_due(slot)
        pending = sequence.pending
        outputs = len(pending) if sequence.wants_every_row else 1
        return Run(slot.index, len(slot.tokens), pending + draft, outputs + len(draft), None, self.plan.request.adapter)

    def record(self, run: Run, rows: Logits) -> Sampler | None:
        """The engine has evaluated the run, and these are its logits.

        If it has a `plain_sampler`, it only returns that, and waits to `take` the token.
        """
        if sampler := self.plain_sampler:
            return sampler
        self.slot.append(run.tokens, self.plan)
        if self.decoding is None:
            if start := self.job.record_prompt(rows, end=self.slot.length):
                self._events.append(start)
            if not self.lacking:
                self.begin_reply()
        elif self._advances:
            self.decoding.advance(rows)
        return None

    def take(self, tokens: Collection[int]) -> bool:
        """Plain draws, all but the last of which have been evaluated too. Returns whether the reply may go on."""
        assert self.decoding is not None
        sequence = self.decoding.sequence
        start = sequence.evaluated
        goes_on = sequence.take(tokens)
        self.slot.append(sequence.tokens[start:-1], self.plan)
        return goes_on

    def begin_reply(self) -> None:
        """Draw the first token, from the logits that all the job's choices share."""
        if self.plan.request.evaluate_only:
            self._events.append(Finish(self._index, "length", "length"))
            self.finished = True
            return
        assert self.job.prompt_logits is not None
        sequence = Sequence(self.plan, self._index, self._slots.chunk)
        self.decoding = Speculation(self.job, sequence, self.slot.index)
        self.decoding.advance(self.job.prompt_logits[None])

    def take_events(self) -> list[Event]:
        """Any token that it has taken is written first."""
        events = self._events
        self._events = []
        if decoding := self.decoding:
            sequence = decoding.sequence
            if sequence.write_taken():  # A run that is under way lacks the forced tokens.
                self._advances = False
                decoding.draft = []
            writer = sequence.writer
            events += writer.events
            writer.events.clear()
            if writer.finished:
                self.finished = True
                events[-1] = self._drafter.finish(decoding, cast(Finish, events[-1]))
        return events
