"""The scheduler's drafts, over all its slots."""

from __future__ import annotations

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from weakref import WeakKeyDictionary

from rapidfuzz.distance import LCSseq

from trimtab.core.events import Drafts, Finish
from trimtab.errors import RequestError, WeightsChangedError, bad_field
from trimtab.local.drafts.lookup import Corpus, Lookup
from trimtab.local.drafts.model import DraftModel
from trimtab.local.drafts.policy import PassCosts, SearchBudget, draft_lengths, seconds_saved
from trimtab.local.drafts.speculation import Speculation
from trimtab.local.engines.protocol import LOOKUP_DRAFTS, NO_DRAFTS, Engine
from trimtab.local.job import Job

_MOST_CALLERS = 16
_log = logging.getLogger(__name__)


class Drafter:
    """`source` is "lookup", "off", or a draft model's engine. None is lookup where the engine allows it."""

    def __init__(self, engine: Engine, source: str | Engine | None = None) -> None:
        if isinstance(source, str) and source not in (LOOKUP_DRAFTS, NO_DRAFTS):
            raise bad_field("draft", source, f'must be "{LOOKUP_DRAFTS}", "{NO_DRAFTS}", or an engine')
        obstacle = "" if engine.runtime.rewinds else "its cache cannot rewind, as a wrong draft needs"
        if obstacle and source not in (None, NO_DRAFTS):
            raise RequestError(f"this model cannot draft: {obstacle}", param="draft")
        self.why_off = "drafts are turned off" if source == NO_DRAFTS else obstacle
        self._most_rows = engine.chunk
        self._model = None if source is None or isinstance(source, str) else DraftModel(source, engine)
        # Each caller's earlier replies. They are kept apart, since a draft's speed would tell of another's text.
        self._replies_to = lru_cache(_MOST_CALLERS)(lambda caller: Corpus())
        self._costs = defaultdict[int, PassCosts](lambda: PassCosts(engine.costs))  # By how many slots decode.
        self._budget = SearchBudget()
        self._corpora: WeakKeyDictionary[Job, tuple[Corpus, Corpus]] = WeakKeyDictionary()  # Its choices share them.

    @property
    def wants_search(self) -> bool:
        return not self.why_off and self._budget.allows_search

    def propose(self, choices: Sequence[Speculation]) -> None:
        """Give a draft to each choice of a pass where that is likely to pay."""
        if not (choices and self.wants_search):
            return
        costs = self._costs[len(choices)]
        try:
            for choice, length in zip(choices, self._search(choices, costs), strict=True):
                choice.take(length)
        except WeightsChangedError as error:  # It would fail at every step from now on.
            _log.warning("Drafting goes on without the draft model: %s.", error)
            self._model = None
        except Exception:  # A request needs no draft, so none may fail for one.
            _log.exception("Drafting failed")

    def timed(self, slots: int, rows: int, seconds: float) -> None:
        """A pass that only decoded took this long."""
        costs = self._costs[slots]
        costs.record(rows, seconds)
        self._budget.earn(costs.seconds(rows))

    def finish(self, speculation: Speculation, event: Finish) -> Finish:
        """Remember the reply, and add its counts to its last event."""
        plan = speculation.sequence.plan
        tokens = speculation.sequence.tokens
        if not self.why_off:
            self._replies_to(plan.request.caller).extend(tokens)
        # By the texts alone, so that usage does not depend on what was drafted.
        appeared = LCSseq.similarity(plan.prediction, tokens) if plan.prediction else 0
        drafts = Drafts(speculation.drafted, speculation.accepted, appeared, len(plan.prediction) - appeared)
        return replace(event, drafts=drafts)

    def _search(self, choices: Sequence[Speculation], costs: PassCosts) -> list[int]:
        """How much each choice should take of what it has offered."""
        began = time.thread_time()
        offers = [choice.offer(self._lookup(choice), self._model) for choice in choices]
        lengths = [0] * len(offers)
        saved = 0.0
        if any(offer.chances for offer in offers):
            rows = sum(len(choice.sequence.pending) for choice in choices)
            lengths = draft_lengths(offers, rows, self._most_rows, costs)
            saved = seconds_saved(offers, lengths, rows, costs)
        self._budget.record(spent=time.thread_time() - began, saved=saved)
        return lengths

    def _lookup(self, choice: Speculation) -> Lookup:
        if choice.lookup is None:
            job = choice.job
            if job not in self._corpora:
                self._corpora[job] = Corpus(job.plan.prompt_text), Corpus(job.plan.prediction)
            prompt, prediction = self._corpora[job]
            choice.lookup = Lookup(prompt, self._replies_to(job.plan.request.caller), prediction)
        return choice.lookup
