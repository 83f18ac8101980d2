"""Having the engine evaluate a pass, and turning its logits into tokens and events.

Most draws depend on nothing but their sampler. Those of a pass are made together, and where the engine leaves the host
free, their tokens are written out while the next pass runs.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trimtab.local.backlog import Backlog
from trimtab.local.engines.cores import usable_cores
from trimtab.local.engines.protocol import Engine, Run
from trimtab.local.roster import Roster
from trimtab.local.slots import Slots
from trimtab.local.streak import Streak
from trimtab.local.task import Task
from trimtab.sampling.batch import sample_plain
from trimtab.sampling.native import Logits

Runs: TypeAlias = dict[Task, Run]


@dataclass
class Timings:
    """Seconds spent since the start, by what on."""

    engine: float = 0.0
    sampling: float = 0.0  # With masks, detokenizing and stops.


class Passes:
    """While a streak is under way, its choices lack their latest tokens: call `end_streak` before using them."""

    def __init__(self, engine: Engine, roster: Roster, slots: Slots, clock: Callable[[], float]) -> None:
        self.timings = Timings()
        self._engine = engine
        self._roster = roster
        self._slots = slots
        self._backlog = Backlog(clock)
        self._overlaps = engine.costs.is_asynchronous and engine.runtime.rewinds  # Writing may prove a run needless.
        # A CPU's threads spin for some time after a pass, and leave no core to sample on.
        self._sampling_threads = usable_cores() if engine.costs.is_asynchronous else 1
        self._streak: Streak | None = None
        self._repeatable: tuple[Runs, list[int]] | None = None  # The last pass and its tokens, if a streak may follow.

    def run(self, runs: Runs) -> float:
        """In as few passes as the engine likes. Returns the engine's seconds."""
        tasks = {task.slot.index: task for task in runs}
        shared = self._engine.passes([run for task, run in runs.items() if not task.plan.isolated])
        isolated = [[run] for task, run in runs.items() if task.plan.isolated]
        seconds = 0.0
        for group in shared + isolated:
            if live := {task: run for run in group if not ((task := tasks[run.slot]).retired or task.job.over)}:
                seconds += self._run(live)
        if not seconds:
            self._roster.report(self._backlog.take_all())  # There was no pass to do it beside.
        return seconds

    def prepare_streak(self) -> bool:
        """Returns whether the next pass can be `repeat`."""
        if self._repeatable:
            self._streak = Streak(*self._repeatable)
        return self._streak is not None and self._streak.can_go_on

    def repeat(self) -> float:
        """Returns the engine's seconds."""
        assert self._streak is not None
        return self._run(self._streak.next_runs())

    def end_streak(self) -> None:
        if self._streak:
            self._hand_out(self._streak.take_drawn())
        self._streak = self._repeatable = None

    def _run(self, runs: Runs) -> float:
        """One forward pass, and its draws."""
        self._repeatable = None
        began = time.perf_counter()
        try:
            paused = {task.slot: task.plan for task in reversed(self._roster.paused)}
            if not self._slots.make_room(sum([len(run.tokens) for run in runs.values()]), paused):
                return 0  # A streak has filled the pool, or a copy has undone some sharing. More must be paused.
            coming = self._engine.evaluate(list(runs.values()))
            self._write_what_is_due()
            logits = coming[:]
        except BaseException as error:
            self.end_streak()
            self._roster.report(self._backlog.take_all())
            return self._run_each_alone(runs, error)
        evaluated = time.perf_counter()
        if self._streak:
            self._draw_in_streak(self._streak, logits)
        else:
            self._record(runs, dict(zip(runs, logits, strict=True)))
        self.timings.engine += evaluated - began
        self.timings.sampling += time.perf_counter() - evaluated
        return evaluated - began

    def _run_each_alone(self, runs: Runs, error: BaseException) -> float:
        """After their pass has failed, so that only the request at fault does."""

        def run_alone(task: Task) -> float:
            run = runs[task]
            if len(runs) == 1 or self._engine.truncate(run.slot, run.start) < run.start:
                raise error
            return self._run({task: run})

        return sum(self._roster.each(runs, run_alone).values())

    def _write_what_is_due(self) -> None:
        streak = self._streak
        is_burst = self._backlog.is_burst_due
        if streak and streak.can_lag and not is_burst:
            return
        if streak:
            self._hand_out(streak.take_drawn())
        self._roster.report(self._backlog.take_all() if is_burst else self._backlog.take_urgent())
        if streak and not streak.is_intact:
            self.end_streak()

    def _record(self, runs: Runs, logits: dict[Task, Logits]) -> None:
        samplers = self._roster.each(runs, lambda task: task.record(runs[task], logits[task]))
        rows = [logits[task] for task in samplers]
        tokens, errors = sample_plain(list(samplers.values()), rows, self._sampling_threads)
        # Only now, since a reader that wakes would take the GIL at every draw.
        self._roster.report([task for task in runs if task not in samplers])
        waiting = self._conclude(list(samplers), tokens, errors)
        if waiting == len(runs) == len(self._roster.running) and all(len(run.tokens) == 1 for run in runs.values()):
            self._repeatable = runs, tokens

    def _draw_in_streak(self, streak: Streak, logits: Sequence[Logits]) -> None:
        tokens, errors = sample_plain(streak.samplers, logits, self._sampling_threads)
        if errors or not streak.add(tokens):
            self.end_streak()
            self._conclude(streak.tasks, tokens, errors)

    def _conclude(self, tasks: list[Task], tokens: list[int], errors: Mapping[int, Exception]) -> int:
        """Each task has had a plain draw. Returns as `_hand_out` does."""
        waiting = self._hand_out({task: [tokens[index]] for index, task in enumerate(tasks) if index not in errors})
        for index, error in errors.items():
            self._roster.fail(tasks[index].job, error)
        return waiting

    def _hand_out(self, drawn: Mapping[Task, Sequence[int]]) -> int:
        """Returns how many of the tasks wait in the backlog. The others are reported now."""
        goes_on = self._roster.each(drawn, lambda task: task.take(drawn[task]))
        waiting = [task for task in goes_on if goes_on[task]] if self._overlaps else []
        self._backlog.add(waiting)
        if len(waiting) < len(drawn):
            self._roster.report([task for task in goes_on if not (self._overlaps and goes_on[task])])
        return len(waiting)
