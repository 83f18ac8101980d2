"""Continuous batching: which slot evaluates what, step by step.

llama.cpp's logits on a CPU are the same to the bit, whatever the batch, as long as:

- prompt tokens are evaluated two or more at a time, since a lone token takes another code path;
- generated tokens are evaluated one for each sequence, and never in a batch with prompt tokens;
- what was cached for generated tokens never serves as part of a later prompt.
"""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from trimtab.engines.protocol import Engine, Step
from trimtab.errors import GenerationError, TrimtabError
from trimtab.generation.events import Event, Finish, Start, Token
from trimtab.generation.plan import Plan
from trimtab.generation.request import Chat
from trimtab.generation.sequence import Sequence
from trimtab.generation.slots import Slot, Slots
from trimtab.generation.writer import describe
from trimtab.sampling.logprobs import raw_logprobs
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw

# A job's events, then None when all are out, or an error in their place. Called on the scheduler's thread.
Sink = Callable[[Event | TrimtabError | None], None]
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One request in the scheduler. Any thread may `cancel` it; its slots are free by the next step."""

    plan: Plan
    sink: Sink
    over: bool = False
    next_choice: int = 0
    finished_choices: int = 0
    logits: Logits | None = None  # After the prompt. Every choice starts from these.
    prefilling: bool = False
    started: float = 0.0
    cached: int = 0
    scored: list[Token] = field(default_factory=list)

    def cancel(self) -> None:
        self.over = True


@dataclass(eq=False)
class _Task:
    """One choice in one slot. It has no sequence until its prompt is evaluated."""

    job: Job
    index: int
    slot: Slot
    sequence: Sequence | None = None


@dataclass
class Timings:
    """Seconds spent since the start, by what on."""

    engine: float = 0.0
    sampling: float = 0.0  # With masks, detokenizing and stops.


class Scheduler:
    """Not thread-safe: a `Worker` drives it. It does no I/O, and touches the engine only inside `step`."""

    def __init__(self, engine: Engine) -> None:
        self.queue: deque[Job] = deque()
        self.timings = Timings()
        self._engine, self._repeatable, self._slots = engine, engine.repeatable, Slots(engine)
        self._tasks: list[_Task] = []
        self._oldest_first = False

    @property
    def busy_slots(self) -> int:
        return len(self._tasks)

    def step(self) -> bool:
        """Admit, evaluate a chunk of prompts, and give each running choice a token. Returns whether work remains."""
        for task in [task for task in self._tasks if task.job.over]:
            self._retire(task)
        self._admit()
        self._prefill()
        self._generate()
        return bool(self._tasks or self.queue)

    def refresh(self) -> bool:
        """With nothing else to do, evaluate a little of a chat's reply as prompt, ready for its next turn."""
        return self._slots.refresh()

    def add(self, jobs: list[Job]) -> None:
        self.queue = deque(job for job in (*self.queue, *jobs) if not job.over)  # Cancelled ones must not pile up.

    def fail_all(self, error: TrimtabError) -> None:
        for job in [*(task.job for task in self._tasks), *self.queue]:
            self._end(job, error)
        self.queue.clear()
        self._tasks.clear()

    def _admit(self) -> None:
        """A prompt's other choices wait to share its evaluation. Others may pass them, but leave them their slots."""
        place = reserved = 0
        while place < len(self.queue):
            job = self.queue[place]
            if job.over or job.next_choice == job.plan.knobs.n:
                del self.queue[place]
            elif len(self._tasks) + reserved >= self._engine.slots:
                break
            elif job.prefilling:
                place, reserved = place + 1, reserved + job.plan.knobs.n - job.next_choice
            else:
                with self._blaming(job):
                    self._start(job)

    def _start(self, job: Job) -> None:
        prompt = job.plan.prompt
        task = _Task(job, job.next_choice, self._slots.take(prompt, _reusable(job)))
        self._tasks.append(task)
        job.next_choice += 1
        if job.logits is None:
            job.prefilling, job.started, job.cached = True, time.monotonic(), task.slot.length
        elif task.slot.length == len(prompt):
            self._begin(task)

    def _prefill(self) -> None:
        """Up to one chunk in all. The shortest and the oldest prompts go first by turns, so that none starves."""
        budget, self._oldest_first = self._engine.chunk, not self._oldest_first
        waiting = [task for task in self._tasks if task.sequence is None]
        if not self._oldest_first:
            waiting.sort(key=lambda task: len(task.job.plan.prompt) - task.slot.length)
        for task in waiting:
            if task.job.over or not budget:
                continue
            with self._blaming(task.job):
                self._catch_up(task)
                left = len(task.job.plan.prompt) - task.slot.length
                size = min(left, budget)
                size -= left - size == 1
                if size >= 2 or size == left:
                    budget -= size
                    self._prefill_chunk(task, size)

    def _catch_up(self, task: _Task) -> None:
        job, held = task.job, task.slot.length
        if job.logits is None:
            self._slots.catch_up(task.slot, job.plan.prompt, _reusable(job))
            job.cached = max(job.cached + task.slot.length - held, 0)

    def _prefill_chunk(self, task: _Task, size: int) -> None:
        job, plan, start = task.job, task.job.plan, task.slot.length
        scoring = plan.scores_prompt and job.logits is None
        with self._timing_engine():
            rows = self._slots.extend_prompt(task.slot, plan.prompt[start : start + size], every_row=scoring)
        if scoring:
            for row, token in zip(rows, plan.prompt[start + 1 :], strict=False):
                scores = raw_logprobs(row, token, plan.knobs.logprobs or 0)
                job.scored.append(describe(plan.tokenizer, Draw(token, scores)))
        if task.slot.length < len(plan.prompt):
            return
        if job.logits is None:
            job.logits, job.prefilling = rows[-1].copy(), False
            job.sink(_start_event(job))
        if plan.request.evaluate_only:
            for index in range(plan.knobs.n):
                job.sink(Finish(index, "length", "length"))
            self._retire(task)
            self._end(job, None)
        else:
            self._begin(task)

    def _begin(self, task: _Task) -> None:
        assert task.job.logits is not None
        task.sequence = Sequence(task.job.plan, task.index, self._engine.chunk)
        self._advance(task, [task.job.logits])

    def _generate(self) -> None:
        steps: list[tuple[Step, _Task]] = []
        for task in sorted(self._tasks, key=lambda task: task.slot.index):
            if task.sequence is None or task.job.over:
                continue
            with self._blaming(task.job):
                sequence, slot = task.sequence, task.slot
                self._slots.rewind(slot, len(task.job.plan.prompt) + sequence.evaluated)
                pending = sequence.pending
                if len(pending) == 1:
                    steps.append((Step(slot.index, slot.length, pending[0]), task))
                    continue
                with self._timing_engine():
                    rows = self._engine.prefill(slot.index, slot.length, pending, every_row=sequence.wants_every_row)
                slot.length += len(pending)
                self._advance(task, list(rows))
        if steps:
            self._decode(steps)

    def _decode(self, steps: list[tuple[Step, _Task]]) -> None:
        try:
            with self._timing_engine():
                rows = self._engine.decode([step for step, _ in steps])
        except Exception as error:
            # Try each alone, so that only the request at fault fails.
            for step, task in steps:
                with self._blaming(task.job):
                    if len(steps) == 1 or self._engine.truncate(step.slot, step.position) != step.position:
                        raise error
                    self._decode([(step, task)])
            return
        for (_, task), row in zip(steps, rows, strict=True):
            task.slot.length += 1
            with self._blaming(task.job):
                self._advance(task, [row])

    def _advance(self, task: _Task, rows: list[Logits]) -> None:
        job, sequence, began = task.job, task.sequence, time.perf_counter()
        assert sequence is not None
        if job.over:
            return
        sequence.advance(rows)
        self.timings.sampling += time.perf_counter() - began
        events, sequence.writer.events = sequence.writer.events, []
        for event in events:
            job.sink(event)
        if sequence.writer.finished:
            self._retire(task)
            job.finished_choices += 1
            if job.finished_choices == job.plan.knobs.n:
                self._end(job, None)

    def _retire(self, task: _Task) -> None:
        self._tasks.remove(task)
        slot, sequence = task.slot, task.sequence
        if sequence and slot.prompt and not self._repeatable:
            slot.prompt += sequence.tokens[: min(sequence.evaluated, slot.length - len(slot.prompt))]
        # A chat's next turn repeats the reply, unless it has reasoning, which templates leave out.
        replied = sequence and sequence.writer.finished and not sequence.writer.reasoning_count
        chatting = replied and isinstance(task.job.plan.request.prompt, Chat)
        self._slots.release(slot, sequence.tokens if sequence and chatting and self._repeatable else [])

    def _end(self, job: Job, error: TrimtabError | None) -> None:
        if not job.over:
            job.over, job.logits = True, None
            try:
                job.sink(error)
            except Exception:
                _log.exception("A request's reader failed")

    @contextmanager
    def _blaming(self, job: Job) -> Iterator[None]:
        """Whatever goes wrong inside fails this job, and no other."""
        try:
            yield
        except BaseException as error:  # Such as a panic in Rust. No signal reaches this thread.
            if not isinstance(error, TrimtabError):
                _log.exception("A request failed")
                error = GenerationError(f"generation failed with {type(error).__name__}; the log has the details")
            for task in self._tasks:
                if task.job is job:
                    task.slot.prompt.clear()  # Its cache may be what is wrong.
                    task.slot.length = 0
            self._end(job, error)

    @contextmanager
    def _timing_engine(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.timings.engine += time.perf_counter() - began


def _reusable(job: Job) -> int:
    """How many of the prompt's tokens may come from the cache."""
    plan = job.plan
    if job.logits is not None:
        return len(plan.prompt)
    # The last token's logits are needed, and it must not be evaluated alone.
    return 0 if plan.scores_prompt or not plan.request.reuse_cache else max(len(plan.prompt) - 2, 0)


def _start_event(job: Job) -> Start:
    plan, tokenizer = job.plan, job.plan.tokenizer
    prompt = plan.prompt + plan.taken_back
    echoed: list[Token] = []
    if plan.request.echo:
        echoed = [describe(tokenizer, Draw(token)) for token in prompt[: len(prompt) - len(job.scored)]] + job.scored
    given = plan.request.prompt
    return Start(
        seed=plan.seed,
        knobs=plan.effective,
        prompt_tokens=len(prompt),
        cached_tokens=job.cached,
        seconds=time.monotonic() - job.started,
        warnings=tuple(plan.warnings),
        truncated=plan.truncated,
        prompt=tuple(echoed),
        prompt_text="" if not echoed else given if isinstance(given, str) else tokenizer.decode(prompt),
    )
