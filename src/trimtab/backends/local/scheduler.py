"""Continuous batching: which slot evaluates what, step by step."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from trimtab.backends.local.admission import FairQueue
from trimtab.backends.local.drafts.drafter import Drafter
from trimtab.backends.local.drafts.speculation import Speculation
from trimtab.backends.local.job import Job
from trimtab.backends.local.pacing import Pacer
from trimtab.backends.local.sequence import Sequence
from trimtab.backends.local.slots import Slot, Slots
from trimtab.backends.local.writer import describe
from trimtab.core.events import Finish, Start
from trimtab.engines.protocol import Engine, Run
from trimtab.errors import GenerationError, TrimtabError
from trimtab.sampling.logprobs import raw_logprobs
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _ChoiceTask:
    """One choice in one slot. It has no sequence until its prompt is evaluated."""

    job: Job
    index: int
    slot: Slot
    speculation: Speculation | None = None
    start: Start | None = None  # Until it is reported.

    @property
    def sequence(self) -> Sequence | None:
        return self.speculation.sequence if self.speculation else None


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
        self.queue = FairQueue()
        self.timings = Timings()
        self._engine = engine
        self._slots = Slots(engine)
        self._drafter = drafter or Drafter(engine)
        self._pacer = Pacer(clock)
        self._tasks: list[_ChoiceTask] = []
        self._oldest_first = False

    @property
    def busy_slots(self) -> int:
        return len(self._tasks)

    def step(self) -> bool:
        """Admit, evaluate a chunk of prompts, and give each running choice a token. Returns whether work remains."""
        for task in [task for task in self._tasks if task.job.over]:
            self._retire(task)
        self._pacer.begin(shared=self._is_shared())
        self._admit()
        # Beside a prompt, a draft would only take rows from it. Beside an isolated choice, its pass cannot be timed.
        may_draft = all(task.sequence and not task.job.plan.isolated for task in self._tasks)
        if may_draft:
            self._drafter.propose([task.speculation for task in self._tasks if task.speculation])
        replies = self._reply_runs()
        rows = sum(len(run.tokens) for run in replies.values())
        planned = self._prompt_runs(beside=rows) | replies
        engine_seconds = self.timings.engine
        tasks = {task.slot.index: task for task in planned}
        drafts = any(task.speculation and task.speculation.draft for task in replies)
        with self._pacer.evaluating(decodes=bool(replies), drafts=drafts):
            for runs in self._passes(planned):
                self._evaluate(runs, tasks)
        if may_draft and self.timings.engine > engine_seconds:
            self._drafter.timed(len(replies), rows, self.timings.engine - engine_seconds)
        return bool(self._tasks or self.queue)

    def add(self, jobs: Iterable[Job]) -> None:
        self.queue.add(jobs)

    def fail_all(self, error: TrimtabError) -> None:
        for job in [*(task.job for task in self._tasks), *self.queue]:
            self._end(job, error)
        self.queue.clear()
        self._tasks.clear()

    def _is_shared(self) -> bool:
        """Whether a choice is decoding while another call has work."""
        calls = {task.job.call_id for task in self._tasks}
        calls.update(itertools.islice(self.queue.call_ids, 2))
        return len(calls) > 1 and any(task.sequence for task in self._tasks)

    def _admit(self) -> None:
        """Each free slot is filled once, though a choice may end at its first token: newcomers arrive between steps."""
        for _ in range(self._engine.slots - len(self._tasks)):
            running = [task.job for task in self._tasks]
            job = self.queue.next_job(running, free_slots=self._engine.slots - len(running))
            if job is None:
                return
            self._attempt(job, self._start, job)
            if not self._pacer.has_time:
                return

    def _start(self, job: Job) -> None:
        task = _ChoiceTask(job, job.next_choice, self._slots.take(job.plan, self._reusable(job)))
        self._tasks.append(task)
        job.next_choice += 1
        if job.logits is None:
            job.started = time.monotonic()
            job.cached = task.slot.length
        elif task.slot.length == len(job.plan.prompt):
            self._begin(task)
            self._report(task)

    def _prompt_runs(self, beside: int) -> dict[_ChoiceTask, Run]:
        """Up to one chunk in all, `beside` so many decoded tokens.

        The shortest and the oldest prompts go first by turns, so that none starves.
        """
        budget = self._engine.chunk
        self._oldest_first = not self._oldest_first
        waiting = [task for task in self._tasks if task.sequence is None]
        if not self._oldest_first:
            waiting.sort(key=lambda task: len(task.job.plan.prompt) - task.slot.length)
        runs: dict[_ChoiceTask, Run] = {}
        for task in waiting:
            if not (budget and self._attempt(task.job, self._catch_up, task, runs)):
                continue
            job = task.job
            start = task.slot.length
            wanted = self._slots.next_chunk(task.slot, job.plan)
            if job.plan.isolated and wanted > budget:
                continue
            if size := self._pacer.grant(
                min(wanted, budget), start, scoring=job.scoring, beside=beside, whole=job.plan.isolated
            ):
                budget -= size
                beside += size
                outputs = size if job.scoring else 1
                runs[task] = Run(task.slot.index, start, job.plan.prompt[start : start + size], outputs)
        return runs

    def _catch_up(self, task: _ChoiceTask, runs: dict[_ChoiceTask, Run]) -> bool:
        """Returns whether to go on now, beside these runs."""
        job = task.job
        slot = task.slot
        held = task.slot.length
        self._slots.save_if_due(slot)
        if job.logits is not None:
            return True
        coming = (other.slot.after(run.tokens, other.job.plan) for other, run in runs.items())
        ready = self._slots.catch_up(slot, job.plan, self._reusable(job), coming)
        job.cached = max(job.cached + slot.length - held, 0)
        return ready

    def _reusable(self, job: Job) -> int:
        """How many of the prompt's tokens may come from the cache."""
        plan = job.plan
        if job.logits is not None:
            return len(plan.prompt)
        if plan.scores_prompt or not plan.request.reuse_cache:
            return 0
        return len(plan.prompt) - 1  # The logits after the last are needed.

    def _reply_runs(self) -> dict[_ChoiceTask, Run]:
        replying = [task for task in self._tasks if task.sequence]
        return {task: run for task in replying if (run := self._attempt(task.job, self._reply_run, task))}

    def _reply_run(self, task: _ChoiceTask) -> Run:
        assert task.speculation is not None
        sequence = task.speculation.sequence
        draft = task.speculation.draft
        slot = task.slot
        self._slots.rewind(slot, task.job.plan, len(task.job.plan.prompt) + sequence.evaluated)
        self._slots.save_if_due(slot)
        pending = sequence.pending
        outputs = len(pending) if sequence.wants_every_row else 1
        return Run(slot.index, slot.length, pending + draft, outputs + len(draft))

    def _passes(self, runs: dict[_ChoiceTask, Run]) -> list[list[Run]]:
        shared = [run for task, run in runs.items() if not task.job.plan.isolated]
        isolated = [[run] for task, run in runs.items() if task.job.plan.isolated]
        return self._engine.passes(shared) + isolated

    def _evaluate(self, runs: list[Run], tasks: dict[int, _ChoiceTask]) -> None:
        runs = [run for run in runs if not tasks[run.slot].job.over]
        began = time.perf_counter()
        try:
            results = self._engine.evaluate(runs) if runs else ()
        except BaseException as error:
            for run in runs:  # Each alone, so that only the request at fault fails.
                job = tasks[run.slot].job
                if len(runs) > 1 and self._attempt(job, self._engine.truncate, run.slot, run.start) == run.start:
                    self._evaluate([run], tasks)
                else:
                    self._fail(job, error)
            return
        self.timings.engine += time.perf_counter() - began
        for run in runs:  # All first, since a failure below empties the slots of its job.
            task = tasks[run.slot]
            task.slot.append(run.tokens, task.job.plan)
        for run, rows in zip(runs, results, strict=True):
            task = tasks[run.slot]
            self._attempt(task.job, self._advance if task.sequence else self._after_chunk, task, rows)
        for run in runs:  # Only now, since a reader that wakes would take the GIL at every draw.
            self._attempt(tasks[run.slot].job, self._report, tasks[run.slot])

    def _attempt(self, job: Job, work: Callable[[*Ts], T], *arguments: *Ts) -> T | None:
        """None if the job is over, or if the work fails it."""
        try:
            return None if job.over else work(*arguments)
        except BaseException as error:
            self._fail(job, error)
            return None

    def _after_chunk(self, task: _ChoiceTask, rows: Logits) -> None:
        job = task.job
        plan = task.job.plan
        if job.scoring:
            for row, token in zip(rows, plan.prompt[task.slot.length - len(rows) + 1 :], strict=False):
                scores = raw_logprobs(row, token, plan.knobs.logprobs or 0)
                job.scored.append(describe(plan.tokenizer, Draw(token, scores)))
        if task.slot.length < len(plan.prompt):
            return
        if job.logits is None:
            job.logits = rows[-1].copy()
            task.start = job.start_event()
        if not plan.request.evaluate_only:
            self._begin(task)

    def _begin(self, task: _ChoiceTask) -> None:
        assert task.job.logits is not None
        sequence = Sequence(task.job.plan, task.index, self._engine.chunk)
        task.speculation = Speculation(task.job, sequence, task.slot.index)
        self._advance(task, task.job.logits[None])

    def _advance(self, task: _ChoiceTask, rows: Logits) -> None:
        assert task.speculation is not None
        began = time.perf_counter()
        task.speculation.advance(rows)
        self.timings.sampling += time.perf_counter() - began

    def _report(self, task: _ChoiceTask) -> None:
        job = task.job
        if task.start:
            job.sink(task.start)
            task.start = None
        if task.speculation is None:
            if job.plan.request.evaluate_only and job.logits is not None:
                for index in range(job.plan.knobs.n):
                    job.sink(Finish(index, "length", "length"))
                self._retire(task)
                self._end(job, None)
            return
        sequence = task.speculation.sequence
        events = sequence.writer.events
        sequence.writer.events = []
        for event in events:
            job.sink(self._drafter.finish(task.speculation, event) if isinstance(event, Finish) else event)
        if sequence.writer.finished:
            self._retire(task)
            job.finished_choices += 1
            if job.finished_choices == job.plan.knobs.n:
                self._end(job, None)

    def _retire(self, task: _ChoiceTask) -> None:
        self._tasks.remove(task)
        sequence = task.sequence
        self.queue.release(task.job, generated=len(sequence.tokens) if sequence else 0)
        self._slots.release(task.slot)

    def _end(self, job: Job, error: TrimtabError | None) -> None:
        if not job.over:
            job.over = True
            job.logits = None
            try:
                job.sink(error)
            except Exception:
                _log.exception("A request's reader failed")

    def _fail(self, job: Job, error: BaseException) -> None:
        """Fail this job, and no other. Even a panic in Rust ends here, and no signal reaches this thread."""
        if not isinstance(error, TrimtabError):
            _log.error("A request failed", exc_info=error)
            error = GenerationError(f"generation failed with {type(error).__name__}; the log has the details")
        for task in self._tasks:
            if task.job is job:
                task.slot.discard()  # Its cache may be what is wrong.
        self._end(job, error)
