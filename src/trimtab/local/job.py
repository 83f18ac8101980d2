"""One request in the scheduler's hands."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from trimtab.core.events import Event, Start, Token
from trimtab.errors import TrimtabError
from trimtab.local.plan import Plan
from trimtab.local.writer import describe
from trimtab.sampling.logprobs import raw_logprobs
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw

# A job's events, then None when all are out, or an error in their place. Called on the scheduler's thread.
Sink = Callable[[Event | TrimtabError | None], None]

_log = logging.getLogger(__name__)
_call_ids = itertools.count(1)
_open_call: ContextVar[int | None] = ContextVar("open_call", default=None)


@contextmanager
def one_call() -> Iterator[None]:
    """The jobs that are made inside share one place in the queue. Any other job is a call of its own."""
    token = _open_call.set(_open_call.get() or next(_call_ids))
    try:
        yield
    finally:
        _open_call.reset(token)


@dataclass(eq=False)
class Job:
    """Any thread may `cancel` it; its slots are free by the next step."""

    plan: Plan
    sink: Sink
    call_id: int = field(default_factory=lambda: _open_call.get() or next(_call_ids))
    over: bool = False
    next_choice: int = 0
    prompt_logits: Logits | None = None  # After the prompt. Every choice starts from these.
    cached: int = 0
    _finished_choices: int = 0
    _started: float = 0.0
    _scored: list[Token] = field(default_factory=list)

    @property
    def prefilling(self) -> bool:
        """Whether its first choice has a slot, and is still evaluating the prompt."""
        return self.next_choice > 0 and self.prompt_logits is None

    @property
    def scoring(self) -> bool:
        """Whether the logits after each token of the prompt are still wanted."""
        return self.plan.scores_prompt and self.prompt_logits is None

    @property
    def reusable(self) -> int:
        """How many of the prompt's tokens may come from the cache."""
        plan = self.plan
        if self.prompt_logits is not None:
            return len(plan.prompt)
        if plan.scores_prompt or not plan.request.reuse_cache:
            return 0
        return len(plan.prompt) - 1  # The logits after the last are needed.

    def begin_choice(self, cached: int) -> int:
        """The next choice has a slot that holds so much of the prompt. Returns its index."""
        if self.next_choice == 0:
            self._started = time.monotonic()
            self.cached = cached
        self.next_choice += 1
        return self.next_choice - 1

    def record_prompt(self, rows: Logits, end: int) -> Start | None:
        """`rows` end with the logits after the first `end` tokens. The prompt's first completion gives its event."""
        plan = self.plan
        if self.scoring:
            del self._scored[end - len(rows) :]  # They come again if the slot has lost them.
            for row, token in zip(rows, plan.prompt[end - len(rows) + 1 :], strict=False):
                scores = raw_logprobs(row, token, plan.knobs.logprobs or 0)
                self._scored.append(describe(plan.tokenizer, Draw(token, scores)))
        if end < len(plan.prompt) or self.prompt_logits is not None:
            return None
        self.prompt_logits = rows[-1].copy()
        return self._start_event()

    def finish_choice(self) -> None:
        self._finished_choices += 1
        if self._finished_choices == self.plan.knobs.n:
            self.end(None)

    def end(self, error: TrimtabError | None) -> None:
        """Tell the reader, unless the job is over already."""
        if self.over:
            return
        self.over = True
        self.prompt_logits = None
        try:
            self.sink(error)
        except Exception:
            _log.exception("A request's reader failed")

    def cancel(self) -> None:
        self.over = True

    def _start_event(self) -> Start:
        plan = self.plan
        tokenizer = self.plan.tokenizer
        prompt = plan.unhealed_prompt
        echoed: list[Token] = []
        echoed_text = ""
        if plan.request.echo:
            unscored = prompt[: len(prompt) - len(self._scored)]
            echoed = [describe(tokenizer, Draw(token)) for token in unscored] + self._scored
            given = plan.request.prompt
            echoed_text = given if isinstance(given, str) else tokenizer.decode(prompt)
        return Start(
            seed=plan.seed,
            knobs=plan.effective,
            prompt_tokens=len(prompt),
            cached_tokens=self.cached,
            seconds=time.monotonic() - self._started,
            warnings=tuple(plan.warnings),
            truncated=plan.truncated,
            prompt=tuple(echoed),
            prompt_text=echoed_text,
        )
