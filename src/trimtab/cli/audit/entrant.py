"""One model or endpoint in an audit: its replies, and what is found of it."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from trimtab.cli.audit.divergence import Baseline
from trimtab.cli.audit.findings import KL, SIZE, SPEED, TOP1, AuditRow
from trimtab.cli.audit.identity import IdentityCheck
from trimtab.cli.audit.scoring import Scorer
from trimtab.cli.batch.measures import CHANGED, Summary
from trimtab.cli.batch.output import Held, Output
from trimtab.cli.batch.run import BatchRun, Opener
from trimtab.cli.batch.tasks import Batch
from trimtab.cli.endpoints import over_backend, remote
from trimtab.cli.reports.figures import Figure, Measure
from trimtab.local.model import Model
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend

_log = logging.getLogger(__name__)


class Entrant:
    """The reference or a candidate, whose replies go to `path`."""

    def __init__(self, source: str, name: str, batch: Batch, line_count: int, path: Path) -> None:
        self.source = source
        self.row = AuditRow(name)
        self.batch = batch
        path.touch()
        self._output = Output(path)
        self.run = BatchRun(self.batch, self._output, line_count)
        self._has_own_noise = False
        self._quantization = ""
        self._measured: dict[Measure, Figure] = {}

    def entries(self) -> Iterator[Held]:
        return self._output.held(self.batch.tasks())

    def answer_with(self, model: Model) -> None:
        backend = LocalBackend(model, Limits(queue=sys.maxsize), self.row.name)
        self.answer(lambda name: over_backend(backend))
        self._quantization = model.runtime.quantization
        self._measured[SIZE] = Figure(backend.served.size / 1e6)

    def answer(self, opener: Opener) -> None:
        _log.info("%s answers the prompts.", self.row.name)
        began = time.perf_counter()
        self.run.finish(opener)
        seconds = time.perf_counter() - began
        bodies = (entry["response"]["body"] for _, entry in self.entries() if not entry["error"])
        if tokens := sum((body.get("usage") or {}).get("completion_tokens") or 0 for body in bodies):
            self._measured[SPEED] = Figure(tokens / seconds)

    async def check_against(self, reference: Scorer) -> None:
        async with remote(self.source, self.batch.models[0]) as endpoint:
            check = IdentityCheck(endpoint, self.batch, reference)
            self.row = await check.run(self.row.name)
        self._has_own_noise = not check.shares_noise

    def compare(self, scorer: Scorer, baseline: Baseline) -> None:
        row = self.row
        if not baseline.shares_vocabulary(scorer):
            self.row = AuditRow(row.name, "differs", "it has another vocabulary, so only its replies are compared")
            return
        row.tokens, row.figures = baseline.compared_with(scorer)
        if not row.tokens:
            self.row = AuditRow(row.name, "unknown", "no prompt is free of pictures, and fits its context")
        elif row.figures[KL].value:
            row.verdict = "differs"
            row.reason = f"it favours another token at {1 - row.figures[TOP1].value:.1%} of the places"
        else:
            row.reason = "its probabilities are the reference's"

    def conclude(self, summary: Summary) -> list[str]:
        """Adds the replies' figures. Returns what a reader must know of them."""
        row = self.row
        row.quantization = self._quantization
        row.figures |= self._measured | summary.figures
        remarks = list(self.run.tally.remarks())
        if self._has_own_noise and self.batch.knobs.temperature:
            row.figures.pop(CHANGED, None)
            remarks.append("it samples with noise of its own, so its replies would differ anyway. Try --temperature 0.")
        if KL in row.figures and row.verdict == "same" and row.figures.get(CHANGED, Figure(1)).value:
            row.verdict = "differs"
            row.reason += ", but its replies are not: its chat template or its default knobs may differ"
        return [f"{row.name}: {remark}" for remark in remarks]
