"""Which waiting prompt gets the next free slot.

A call is the jobs that were asked for together, such as the prompts of one HTTP request. The slot goes to the call
that holds the fewest, and among those to the one that has waited longest since it arrived or gave one back. So a
newcomer gets the next slot that a batch frees, and no stream of newcomers can starve the batch.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from trimtab.local.job import Job

# A prompt that gives up its last slot loses its KV cache, and is prefilled again for its other choices. So it first
# generates one token for this many of its own, which keeps the repeated work a small part of the whole.
_PROMPT_TOKENS_PER_GENERATED = 4


@dataclass
class _QueuedCall:
    jobs: deque[Job] = field(default_factory=deque)
    generated: int = 0  # Tokens since it last went to the back of the line.


class FairQueue:
    """Jobs that have a choice still to start. Any thread may iterate over it; the rest is for the scheduler's."""

    def __init__(self) -> None:
        self._line: OrderedDict[int, _QueuedCall] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._line)

    def __iter__(self) -> Iterator[Job]:
        for call in list(self._line.values()):
            yield from call.jobs.copy()

    @property
    def call_ids(self) -> Iterable[int]:
        return self._line.keys()

    def add(self, jobs: Iterable[Job]) -> None:
        for call_id in list(self._line):  # Or cancelled ones would pile up while every slot is busy.
            self._drop_finished(call_id)
        for job in jobs:
            self._line.setdefault(job.call_id, _QueuedCall()).jobs.append(job)

    def next_job(self, running: Sequence[Job], free_slots: int) -> Job | None:
        """The job whose choice should start now. `running` has an entry for each busy slot."""
        held = Counter(job.call_id for job in running)
        for call_id in sorted(self._line, key=held.__getitem__):
            self._drop_finished(call_id)
            if call_id in self._line and (job := _first_ready(self._line[call_id].jobs, free_slots)):
                return job
        return None

    def release(self, job: Job, generated: int) -> None:
        """One of the job's choices has given its slot back, after generating so many tokens."""
        call = self._line.get(job.call_id)
        if call is None:
            return
        call.generated += generated
        if _is_waiting(job) and call.generated * _PROMPT_TOKENS_PER_GENERATED < len(job.plan.prompt):
            self._line.move_to_end(job.call_id, last=False)
        else:
            call.generated = 0
            self._line.move_to_end(job.call_id)

    def _drop_finished(self, call_id: int) -> None:
        jobs = self._line[call_id].jobs
        while jobs and not _is_waiting(jobs[0]):
            jobs.popleft()
        if not jobs:
            del self._line[call_id]


def _is_waiting(job: Job) -> bool:
    return not job.over and job.next_choice < job.plan.knobs.n


def _first_ready(jobs: Iterable[Job], free_slots: int) -> Job | None:
    """A prompt's other choices wait to share its prefill. The call's later prompts leave them their slots."""
    for job in filter(_is_waiting, jobs):
        if free_slots <= 0:
            break
        if not job.prefilling:
            return job
        free_slots -= job.plan.knobs.n - job.next_choice
    return None
