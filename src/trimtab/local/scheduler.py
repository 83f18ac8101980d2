"""Continuous batching. Each step decides which tokens of which choices are evaluated next."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable

from trimtab.local.drafts.drafter import Drafter
from trimtab.local.engines.protocol import Engine
from trimtab.local.pacing import Pacer
from trimtab.local.passes import Passes, Runs
from trimtab.local.roster import Roster
from trimtab.local.slots import Slots
from trimtab.local.task import Task


class Scheduler:
    """Not thread-safe: a `Worker` drives it. It does no I/O, and touches the engine only inside `step`."""

    def __init__(
        self, engine: Engine, clock: Callable[[], float] = time.perf_counter, drafter: Drafter | None = None
    ) -> None:
        self._engine = engine
        self._slots = Slots(engine)
        self._roster = Roster(self._slots)
        self._passes = Passes(engine, self._roster, self._slots, clock)
        self._drafter = drafter or Drafter(engine)
        self._pacer = Pacer(engine.costs, clock)
        self._oldest_first = False
        self.waiting = self._roster.waiting
        self.running = self._roster.running
        self.timings = self._passes.timings

    def step(self) -> bool:
        """Evaluate a chunk of prompts, and give each decoding choice a token. Returns whether work remains."""
        if not self._repeat_last_pass():
            self._passes.end_streak()
            self._schedule_passes()
        return bool(self.running or self.waiting)

    def _repeat_last_pass(self) -> bool:
        """Unless there is something to decide. Returns whether it did."""
        choices = len(self.running)
        can_admit = self.waiting and choices < self._engine.slots
        if can_admit or self._drafter.wants_search or not self._passes.prepare_streak():
            return False
        self._pacer.begin(shared=False)
        with self._pacer.evaluating(decodes=True, drafts=False):
            seconds = self._passes.repeat()
        if seconds:
            self._drafter.timed(choices, choices, seconds)
        return bool(seconds)

    def _schedule_passes(self) -> None:
        roster = self._roster
        for task in [task for task in self.running if task.job.over]:
            roster.retire(task)
        self._pacer.begin(shared=self._is_shared())
        self._admit()
        astray = [task for task in self.running if task.lacking]
        roster.each(astray, Task.rewind)
        active = self._share_the_pool()
        prefilling = [task for task in astray if task.lacking and task not in roster.paused]
        decoding = [task for task in active if task not in prefilling]

        # Beside a prompt, a draft would only take rows from it. Beside an isolated choice, its pass cannot be timed.
        may_draft = not prefilling and not any(task.plan.isolated for task in decoding)
        if may_draft:
            self._drafter.propose([task.decoding for task in decoding if task.decoding])
        decodes = roster.each(decoding, Task.decode_run)
        rows = sum([len(run.tokens) for run in decodes.values()])
        prefills = self._schedule_prefills(prefilling, beside=rows)

        has_drafts = may_draft and any(task.decoding.draft for task in decodes if task.decoding)
        with self._pacer.evaluating(decodes=bool(decodes), drafts=has_drafts):
            seconds = self._passes.run(prefills | decodes)
        if seconds and may_draft:
            self._drafter.timed(len(decodes), rows, seconds)
        self._encode_pictures(active)

    def _is_shared(self) -> bool:
        """Whether a choice is decoding while another call has work."""
        calls = {task.job.call_id for task in self.running}
        calls.update(itertools.islice(self.waiting.call_ids, 2))
        return len(calls) > 1 and any(task.decoding and task not in self._roster.paused for task in self.running)

    def _admit(self) -> None:
        """Each free slot is filled once, though a choice may end at its first token: newcomers arrive between steps."""
        if not self.waiting:
            return
        for _ in range(self._engine.slots - len(self.running)):
            jobs = [task.job for task in self.running]
            job = self.waiting.next_job(jobs, free_slots=self._engine.slots - len(jobs))
            if job is None:
                return
            try:
                task = Task(job, self._slots, self._drafter)
                self.running.append(task)
                if not task.lacking:  # An earlier choice has evaluated it.
                    task.begin_reply()
                    self._roster.report([task])
            except BaseException as error:
                self._roster.fail(job, error)
            if not self._pacer.has_time:
                return

    def _share_the_pool(self) -> list[Task]:
        """The oldest tasks, as many as the pool can hold with a step's more tokens. One alone always fits.

        The others wait, and give up their cells as those are needed.
        """
        chunk = self._engine.chunk
        context = self._engine.context
        lengths = {task.slot: min(task.length + chunk, context) for task in self.running}
        while not self._slots.can_hold(lengths):
            lengths.popitem()
        self._roster.paused = self.running[len(lengths) :]
        return self.running[: len(lengths)]

    def _schedule_prefills(self, tasks: list[Task], beside: int) -> Runs:
        """Up to one chunk in all, `beside` so many decoded tokens.

        The shortest and the oldest prompts go first by turns, so that none starves.
        """
        self._oldest_first = not self._oldest_first
        runs: Runs = {}

        def schedule(task: Task) -> None:
            taken = sum(len(run.tokens) for run in runs.values())
            budget = self._engine.chunk - taken
            coming = (other.slot.after(run.tokens, other.plan) for other, run in runs.items())
            if budget > 0 and task.catch_up(coming) and (size := self._prefill_size(task, budget, beside + taken)):
                runs[task] = task.prefill_run(size)

        in_order = tasks if self._oldest_first else sorted(tasks, key=lambda task: task.lacking)
        self._roster.each(in_order, schedule)
        return runs

    def _prefill_size(self, task: Task, budget: int, beside: int) -> int:
        wanted = self._slots.next_chunk(task.slot, task.plan, task.length)
        whole = task.needs_whole_chunk
        if not whole:
            wanted = min(wanted, budget)
        elif min(wanted, self._engine.chunk) > budget:
            return 0
        return self._pacer.grant(wanted, task.slot.length, scoring=task.job.scoring, beside=beside, whole=whole)

    def _encode_pictures(self, tasks: list[Task]) -> None:
        """For about as long as a step's prompts may take."""
        if self._engine.vision:
            began = time.perf_counter()
            awaited = [picture for task in tasks if not task.job.over and (picture := task.awaited_picture)]
            self._engine.vision.encode(awaited, self._pacer.extra_seconds)
            self.timings.engine += time.perf_counter() - began
