"""A local model as a backend: the bridge between the event loop and the generation thread."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from trimtab.apis.route import Call, ServedModel
from trimtab.constraints.grammar import compile_grammar
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Delta, Event, Start, Token
from trimtab.core.request import Request
from trimtab.errors import OverloadedError, RequestError, TrimtabError
from trimtab.knobs import Knobs
from trimtab.local.job import Job, one_call
from trimtab.local.model import Model
from trimtab.local.plan import Plan
from trimtab.local.planner import Planner
from trimtab.local.redraw import redraw
from trimtab.server.backend import Batch, weight
from trimtab.server.background import background_pool
from trimtab.server.limits import Limits, flag_for, is_past_share

_PLANNERS = 4  # Threads that tokenize and compile grammars; so many can be slow at once and hold up nobody.
_PLAIN_BATCH = 4096  # A plain reply wakes the event loop only this often, since each wake slows the engine.
_PACE = 0.04  # Seconds. For the same reason, a stream of more than two tokens in this time sends them together.
_LULL = 1.0  # Seconds between looks for a moment without requests.


class LocalBackend:
    """The model stays the caller's to close. It is served under `name`, or else its own."""

    def __init__(self, model: Model, limits: Limits, name: str = "") -> None:
        self._model = model
        self._limits = limits
        self._planners = background_pool("trimtab-planner", _PLANNERS)
        self._planning: list[int] = []  # How many prompts each request has that is being planned.
        self._warming: asyncio.Task[None] | None = None
        engine = model.engine
        planner = model.planner
        self.served = ServedModel(
            name or model.name,
            context=engine.context,
            slots=engine.slots,
            engine=engine.name,
            tokenizer=model.tokenizer,
            info=replace(
                engine.info,
                chat_template=planner.chat_template.source if planner.chat_template else None,
                sees=model.sees,
            ),
            adapters=engine.adapters,
            defaults=planner.defaults,
            stages=planner.stages,
            infill_template=model.infill_template.name if model.infill_template else None,
            created=int(time.time()),
            size=engine.info.size,
            gpu_share=model.runtime.gpu_share,
            setup=model.setup,
            strict=planner.strict,
            local=_Inspector(planner),
        )

    async def start(self) -> None:
        self._warming = asyncio.create_task(self._warm_up_constraints())

    async def _warm_up_constraints(self) -> None:
        """The first constraint indexes the vocabulary, holding the GIL. Better in a lull than beside a stream."""
        await asyncio.sleep(_LULL)
        while self._waiting() or self._model.worker.scheduler.running:
            await asyncio.sleep(_LULL)
        self._planners.submit(compile_grammar, Knobs(regex="a"), self._model.tokenizer)

    async def ready(self) -> bool:
        return self._model.worker.alive

    async def generate(self, call: Call) -> AsyncGenerator[Batch, None]:
        self._check_queue(len(call.requests))
        inbox = _Inbox(self._limits, streaming=call.stream)
        plans = await self._plan(call.requests)
        with one_call():
            inbox.jobs = [Job(plan, partial(inbox.put, index)) for index, plan in enumerate(plans)]
        try:
            self._model.worker.submit(inbox.jobs)
            call.on_accepted()
            while batch := await inbox.take():
                yield batch
        finally:
            inbox.cancel()
            if unread := inbox.drain():
                call.on_unread(unread)

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        raise RequestError(f"{self.served.name} is not an embedding model; serve one beside it", param="model")

    def gauges(self) -> Mapping[str, float]:
        worker = self._model.worker
        return {
            "failed": worker.has_died,
            "waiting": self._waiting(),
            "running": len(worker.scheduler.running),
            "engine_seconds": worker.scheduler.timings.engine,
            "sampling_seconds": worker.scheduler.timings.sampling,
        }

    async def close(self) -> None:
        if self._warming:
            self._warming.cancel()
        await asyncio.to_thread(self._planners.shutdown, cancel_futures=True)

    async def _plan(self, requests: Sequence[Request]) -> list[Plan]:
        """One at a time, so that other calls get their turn, and none is planned for a client that has left."""
        plans = []
        echoed = 0
        self._planning.append(len(requests))
        try:
            for request in requests:
                plan = await asyncio.wrap_future(self._planners.submit(self._model.planner.plan, request))
                plans.append(plan)
                if request.echo:
                    echoed += len(plan.prompt) * plan.knobs.n * (1 + (plan.knobs.logprobs or 0))
                    self._limits.enforce(
                        "reply_tokens", echoed, "the echo would hold {} tokens and alternatives, or more"
                    )
        finally:
            self._planning.remove(len(requests))
        return plans

    def _check_queue(self, prompts: int) -> None:
        most = self._limits.queue
        waiting_calls = self._model.worker.waiting_calls + len(self._planning)
        if self._waiting() >= most and is_past_share(prompts, most, waiting_calls):
            raise OverloadedError(f"the queue is full, at {most} prompts ({flag_for('queue')})")

    def _waiting(self) -> int:
        return self._model.worker.waiting + sum(self._planning)


class _Inspector:
    """What routes may ask of a local model without running its engine."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner

    def count_tokens(self, request: Request) -> int:
        plan = self._planner.plan(request)
        return len(plan.prompt) + len(plan.taken_back)

    @property
    def picture_marker(self) -> str:
        chat = self._planner.chat
        return chat.picture_spelling.text.strip() if chat else ""

    def redraw(self, request: Request, name: str) -> Token:
        assert self._planner.snapshots is not None
        snapshot = self._planner.snapshots.recall(request.caller, name)
        # A dragged slider must not push out real positions.
        plan = replace(self._planner.plan(request), snapshots=None)
        if plan.prompt_text != snapshot.prompt.tolist():
            raise RequestError("the prompt comes to other tokens than it did, so this needs a new run", param="prompt")
        return redraw(plan, snapshot)


class _Inbox:
    """One call's events. The generation thread never waits here: a reader that falls too far behind is dropped."""

    def __init__(self, limits: Limits, *, streaming: bool) -> None:
        self.jobs: list[Job] = []
        self._limits = limits
        self._streaming = streaming
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._lock = threading.Lock()
        self._batch: Batch = []
        self._weight = 0
        self._ended = 0  # Jobs.
        self._woken = False
        self._resting = False  # Whether the reader waits for the next beat, and not for the next event.
        self._error: TrimtabError | None = None

    def put(self, index: int, item: Event | TrimtabError | None) -> None:
        with self._lock:
            try:
                urgent = self._accept(index, item)
            except TrimtabError as error:
                self._error = self._error or error
                urgent = True
                self.cancel()
            wake = urgent and not self._woken
            if urgent:
                self._woken = True
        if wake and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._arrived.set)

    def _accept(self, index: int, item: Event | TrimtabError | None) -> bool:
        """Returns whether the reader should hear at once."""
        if isinstance(item, TrimtabError):
            raise item
        if item is None:
            self._ended += 1
            return self._ended == len(self.jobs)
        if self._streaming:
            self._limits.enforce("unread_tokens", self._weight, "the stream's reader is {} tokens behind", status=408)
        self._batch.append((index, item))
        if isinstance(item, Start):
            return True  # An echo comes all at once, however quick the reader is, and has a limit of its own.
        self._weight += weight(item)
        return (self._streaming and not self._resting) or self._weight >= _PLAIN_BATCH

    async def take(self) -> Batch:
        """The events since the last call; none once all have been taken."""
        if self._resting:
            # On a beat that all streams share, so that one wake serves them. A timer may be a millisecond early.
            beat = (self._loop.time() + 0.002) // _PACE + 1
            alarm = self._loop.call_at(beat * _PACE, self._arrived.set)
            await self._arrived.wait()
            alarm.cancel()
        soon = self._loop.time() + _PACE / 2
        while True:
            with self._lock:
                batch = self._batch
                self._batch = []
                self._weight = 0
                self._woken = False
                self._arrived.clear()
                fast = self._streaming and self._loop.time() < soon and not (self._error or self._ended)
                self._resting = fast and any(isinstance(event, Delta) for _, event in batch)
                if self._error and not batch:
                    raise self._error
                if batch or self._ended == len(self.jobs):
                    return batch
            await self._arrived.wait()

    def drain(self) -> Batch:
        with self._lock:
            batch = self._batch
            self._batch = []
        return batch

    def cancel(self) -> None:
        jobs = self.jobs
        self.jobs = []  # Each job's sink points back here, and a cycle would hold its memory.
        for job in jobs:
            job.cancel()
