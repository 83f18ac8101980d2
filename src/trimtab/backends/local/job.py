"""One request in the scheduler's hands."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from trimtab.backends.local.plan import Plan
from trimtab.backends.local.writer import describe
from trimtab.core.events import Event, Start, Token
from trimtab.errors import TrimtabError
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw

# A job's events, then None when all are out, or an error in their place. Called on the scheduler's thread.
Sink = Callable[[Event | TrimtabError | None], None]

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
    finished_choices: int = 0
    logits: Logits | None = None  # After the prompt. Every choice starts from these.
    started: float = 0.0
    cached: int = 0
    scored: list[Token] = field(default_factory=list)

    @property
    def prefilling(self) -> bool:
        """Whether its first choice has a slot, and is still evaluating the prompt."""
        return self.next_choice > 0 and self.logits is None

    @property
    def scoring(self) -> bool:
        """Whether the logits after each token of the prompt are still wanted."""
        return self.plan.scores_prompt and self.logits is None

    def cancel(self) -> None:
        self.over = True

    def start_event(self) -> Start:
        plan = self.plan
        tokenizer = self.plan.tokenizer
        prompt = plan.unhealed_prompt
        echoed: list[Token] = []
        echoed_text = ""
        if plan.request.echo:
            unscored = prompt[: len(prompt) - len(self.scored)]
            echoed = [describe(tokenizer, Draw(token)) for token in unscored] + self.scored
            given = plan.request.prompt
            echoed_text = given if isinstance(given, str) else tokenizer.decode(prompt)
        return Start(
            seed=plan.seed,
            knobs=plan.effective,
            prompt_tokens=len(prompt),
            cached_tokens=self.cached,
            seconds=time.monotonic() - self.started,
            warnings=tuple(plan.warnings),
            truncated=plan.truncated,
            prompt=tuple(echoed),
            prompt_text=echoed_text,
        )
