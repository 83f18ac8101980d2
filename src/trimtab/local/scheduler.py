"""Continuous batching. Each step schedules runs, has the engine evaluate them, and records the logits.

Most draws depend on nothing but their sampler. Those of a pass are made together, and where the engine leaves the host
free, their tokens are written out while the next pass runs.
"""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from trimtab.errors import GenerationError, TrimtabError
from trimtab.local.admission import FairQueue
from trimtab.local.backlog import Backlog
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.engines.cores import usable_cores
from trimtab.local.engines.protocol import Engine, Run
from trimtab.local.job import Job
from trimtab.local.pacing import Pacer
from trimtab.local.slots import Slots
from trimtab.local.task import Task
from trimtab.sampling.batch import sample_plain
from trimtab.sampling.native import Logits

T = TypeVar("T")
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
        self._backlog = Backlog(clock)
        self._overlaps = engine.costs.is_asynchronous and engine.runtime.rewinds  # Writing may prove a run needless.
        # A CPU's threads spin for some time after a pass, and leave no core to sample on.
        self._sampling_threads = usable_cores() if engine.costs.is_asynchronous else 1

    def step(self) -> bool:
        """Evaluate a chunk of prompts, and give each decoding choice a token. Returns whether work remains."""
        for task in [task for task in self.running if task.job.over]:
            self._retire(task)
        self._pacer.begin(shared=self._is_shared())
        self._admit()
        astray = [task for task in self.running if task.lacking]
        self._each(astray, Task.rewind)
        active = self._share_the_pool()
        prefilling = [task for task in astray if task.lacking and task not in self.paused]
        decoding = [task for task in active if task not in prefilling]

        # Beside a prompt, a draft would only take rows from it. Beside an isolated choice, its pass cannot be timed.
        may_draft = not prefilling and not any(task.plan.isolated for task in decoding)
        if may_draft:
            self._drafter.propose([task.decoding for task in decoding if task.decoding])
        decodes = self._each(decoding, Task.decode_run)
        rows = sum([len(run.tokens) for run in decodes.values()])
        prefills = self._schedule_prefills(prefilling, beside=rows)

        has_drafts = may_draft and any(task.decoding.draft for task in decodes if task.decoding)
        with self._pacer.evaluating(decodes=bool(decodes), drafts=has_drafts):
            seconds = sum(map(self._run, self._passes(prefills | decodes)))
        if not seconds:
            self._each(self._backlog.take_all(), self._report)  # There was no pass to do it beside.
        elif may_draft:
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
                    self._report(task)
            except BaseException as error:
                self._fail(job, error)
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
        self.paused = self.running[len(lengths) :]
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

        self._each(tasks if self._oldest_first else sorted(tasks, key=lambda task: task.lacking), schedule)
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
        runs = {task: run for task, run in runs.items() if not (task.retired or task.job.over)}
        if not runs:
            return 0
        began = time.perf_counter()
        try:
            paused = {task.slot: task.plan for task in reversed(self.paused)}
            if not self._slots.make_room(sum([len(run.tokens) for run in runs.values()]), paused):
                return 0  # A copy has undone some sharing in this step, so the next will pause more.
            coming = self._engine.evaluate(list(runs.values()))
            self._each(self._backlog.take_due(), self._report)
            logits = dict(zip(runs, coming, strict=True))
        except BaseException as error:
            self._each(self._backlog.take_all(), self._report)
            return self._run_each_alone(runs, error)
        evaluated = time.perf_counter()
        self._record(runs, logits)
        self.timings.engine += evaluated - began
        self.timings.sampling += time.perf_counter() - evaluated
        return evaluated - began

    def _record(self, runs: Runs, logits: dict[Task, Logits]) -> None:
        samplers = self._each(runs, lambda task: task.record(runs[task], logits[task]))
        outcomes = sample_plain(list(samplers.values()), [logits[task] for task in samplers], self._sampling_threads)
        due = runs.copy()
        for task, outcome in zip(samplers, outcomes, strict=True):
            if not isinstance(outcome, int):
                self._each([task], self._report)
                self._fail(task.job, outcome)
            elif task.take(outcome) and self._overlaps:
                self._backlog.add(task)
                del due[task]
        self._each(due, self._report)  # Only now, since a reader that wakes would take the GIL at every draw.

    def _run_each_alone(self, runs: Runs, error: BaseException) -> float:
        """After their pass has failed, so that only the request at fault does."""

        def run_alone(task: Task) -> float:
            run = runs[task]
            if len(runs) == 1 or self._engine.truncate(run.slot, run.start) < run.start:
                raise error
            return self._run({task: run})

        return sum(self._each(runs, run_alone).values())

    def _report(self, task: Task) -> None:
        for event in task.take_events():
            task.job.sink(event)
        if task.finished:
            self._retire(task)
            task.job.finish_choice()

    def _retire(self, task: Task) -> None:
        task.retired = True
        self.running.remove(task)
        self.waiting.release(task.job, task.generated)
        self._slots.release(task.slot)

    def _each(self, tasks: Iterable[Task], act: Callable[[Task], T | None]) -> dict[Task, T]:
        """What `act` gives for those that are not over. A failure ends that task's job, and no other."""
        results = {}
        for task in tasks:
            if not (task.retired or task.job.over):
                try:
                    if (result := act(task)) is not None:
                        results[task] = result
                except BaseException as error:  # A panic in Rust is one. No signal reaches this thread.
                    self._fail(task.job, error)
        return results

    def _fail(self, job: Job, error: BaseException) -> None:
        for task in self.running:
            if task.job is job:
                task.slot.discard()  # Its cache may be what is wrong.
        job.end(_fit_for_a_reply(error))


def _fit_for_a_reply(error: BaseException) -> TrimtabError:
    if isinstance(error, TrimtabError):
        return error
    _log.error("A request failed", exc_info=error)
    return GenerationError(f"generation failed with {type(error).__name__}; the log has the details")
