"""Continuous batching. Each step schedules runs, has the engine evaluate them, and records the logits."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from trimtab.errors import GenerationError, TrimtabError
from trimtab.local.admission import FairQueue
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.engines.protocol import Engine, Run
from trimtab.local.job import Job
from trimtab.local.pacing import Pacer
from trimtab.local.slots import Slot, Slots
from trimtab.local.task import Task

Runs: TypeAlias = dict[Task, Run]
_log = logging.getLogger(__name__)


@dataclass
class Timings:
    """Seconds spent since the start, by what on."""

    engine: float = 0.0
    sampling: float = 0.0  # With masks, detokenizing and stops.


class Scheduler:
    """Not thread-safe: a `Worker` drives it. It does no I/O, and touches the engine only inside `step`."""

    def __init__(
        self, engine: Engine, clock: Callable[[], float] = time.perf_counter, drafter: Drafter | None = None
    ) -> None:
        self.waiting = FairQueue()
        self.running: list[Task] = []
        self.paused: list[Task] = []  # The youngest of `running`, while the pool has no room for them.
        self.timings = Timings()
        self._engine = engine
        self._slots = Slots(engine)
        self._drafter = drafter or Drafter(engine)
        self._pacer = Pacer(engine.costs, clock)
        self._oldest_first = False

    def step(self) -> bool:
        """Evaluate a chunk of prompts, and give each decoding choice a token. Returns whether work remains."""
        for task in [task for task in self.running if task.job.over]:
            self._retire(task)
        self._pacer.begin(shared=self._is_shared())
        self._admit()
        active = self._share_the_pool()

        # Beside a prompt, a draft would only take rows from it. Beside an isolated choice, its pass cannot be timed.
        may_draft = all(task.can_decode and not task.plan.isolated for task in active)
        if may_draft:
            self._drafter.propose([task.decoding for task in active if task.decoding])
        decodes = self._schedule_decodes(active)
        rows = sum(len(run.tokens) for run in decodes.values())
        prefills = self._schedule_prefills(active, beside=rows)

        has_drafts = any(task.decoding and task.decoding.draft for task in decodes)
        with self._pacer.evaluating(decodes=bool(decodes), drafts=has_drafts):
            seconds = sum(map(self._run, self._passes(prefills | decodes)))
        if may_draft and seconds:
            self._drafter.timed(len(decodes), rows, seconds)
        self._encode_pictures(active)
        return bool(self.running or self.waiting)

    def _is_shared(self) -> bool:
        """Whether a choice is decoding while another call has work."""
        calls = {task.job.call_id for task in self.running}
        calls.update(itertools.islice(self.waiting.call_ids, 2))
        return len(calls) > 1 and any(task.decoding and task not in self.paused for task in self.running)

    def _admit(self) -> None:
        """Each free slot is filled once, though a choice may end at its first token: newcomers arrive between steps."""
        for _ in range(self._engine.slots - len(self.running)):
            jobs = [task.job for task in self.running]
            job = self.waiting.next_job(jobs, free_slots=self._engine.slots - len(jobs))
            if job is None:
                return
            with self._failing_alone(job):
                task = Task(job, self._slots, self._drafter)
                self.running.append(task)
                if not task.lacking:  # An earlier choice has evaluated it.
                    task.begin_reply()
                    self._report(task)
            if not self._pacer.has_time:
                return

    def _share_the_pool(self) -> list[Task]:
        """The oldest tasks, as many as the pool can hold with a step's more tokens. One alone always fits.

        The others wait, and give up their cells as those are needed.
        """
        lengths: dict[Slot, int] = {}
        active: list[Task] = []
        self.paused = []
        for task in self.running:
            if not task.job.over:
                with self._failing_alone(task.job):
                    task.rewind()
        for task in self.running:
            lengths[task.slot] = min(task.length + self._engine.chunk, self._engine.context)
            fits = not self.paused and self._slots.can_hold(lengths)
            (active if fits else self.paused).append(task)
        return active

    def _schedule_decodes(self, tasks: list[Task]) -> Runs:
        runs: Runs = {}
        for task in tasks:
            if task.can_decode and not task.job.over:
                with self._failing_alone(task.job):
                    runs[task] = task.decode_run()
        return runs

    def _schedule_prefills(self, tasks: list[Task], beside: int) -> Runs:
        """Up to one chunk in all, `beside` so many decoded tokens.

        The shortest and the oldest prompts go first by turns, so that none starves.
        """
        prefilling = [task for task in tasks if not task.can_decode and not task.job.over]
        self._oldest_first = not self._oldest_first
        if not self._oldest_first:
            prefilling.sort(key=lambda task: task.lacking)
        runs: Runs = {}
        budget = self._engine.chunk
        for task in prefilling:
            with self._failing_alone(task.job):
                coming = (other.slot.after(run.tokens, other.plan) for other, run in runs.items())
                if budget > 0 and task.catch_up(coming) and (size := self._prefill_size(task, budget, beside)):
                    runs[task] = task.prefill_run(size)
                    budget -= size
                    beside += size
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

    def _passes(self, runs: Runs) -> list[Runs]:
        tasks = {task.slot.index: task for task in runs}
        shared = self._engine.passes([run for task, run in runs.items() if not task.plan.isolated])
        isolated = [[run] for task, run in runs.items() if task.plan.isolated]
        return [{tasks[run.slot]: run for run in group} for group in shared + isolated]

    def _run(self, runs: Runs) -> float:
        """One forward pass, and its draws. Returns the engine's seconds."""
        runs = {task: run for task, run in runs.items() if not task.job.over}
        if not runs:
            return 0
        began = time.perf_counter()
        try:
            paused = {task.slot: task.plan for task in reversed(self.paused)}
            if not self._slots.make_room(sum(len(run.tokens) for run in runs.values()), paused):
                return 0  # A copy has undone some sharing in this step, so the next will pause more.
            results = self._engine.evaluate(list(runs.values()))
        except BaseException as error:
            return self._run_each_alone(runs, error)
        evaluated = time.perf_counter()
        for (task, run), rows in zip(runs.items(), results, strict=True):
            if not task.job.over:
                with self._failing_alone(task.job):
                    task.record(run, rows)
        self.timings.engine += evaluated - began
        self.timings.sampling += time.perf_counter() - evaluated
        for task in runs:  # Only now, since a reader that wakes would take the GIL at every draw.
            if not task.job.over:
                with self._failing_alone(task.job):
                    self._report(task)
        return evaluated - began

    def _run_each_alone(self, runs: Runs, error: BaseException) -> float:
        """After their pass has failed, so that only the request at fault does."""
        seconds = 0.0
        for task, run in runs.items():
            with self._failing_alone(task.job):
                if len(runs) == 1 or self._engine.truncate(run.slot, run.start) < run.start:
                    raise error
                seconds += self._run({task: run})
        return seconds

    def _report(self, task: Task) -> None:
        for event in task.take_events():
            task.job.sink(event)
        if task.finished:
            self._retire(task)
            task.job.finish_choice()

    def _retire(self, task: Task) -> None:
        self.running.remove(task)
        self.waiting.release(task.job, task.generated)
        self._slots.release(task.slot)

    @contextmanager
    def _failing_alone(self, job: Job) -> Iterator[None]:
        """A failure inside ends this job, and no other. So does a panic in Rust; no signal reaches this thread."""
        try:
            yield
        except BaseException as error:
            for task in self.running:
                if task.job is job:
                    task.slot.discard()  # Its cache may be what is wrong.
            job.end(_fit_for_a_reply(error))


def _fit_for_a_reply(error: BaseException) -> TrimtabError:
    if isinstance(error, TrimtabError):
        return error
    _log.error("A request failed", exc_info=error)
    return GenerationError(f"generation failed with {type(error).__name__}; the log has the details")
