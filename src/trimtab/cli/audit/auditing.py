"""`audit`. Each model answers the prompts as a batch, on the same seeds, and one model is loaded at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from trimtab.cli.audit.divergence import Baseline
from trimtab.cli.audit.entrant import Entrant
from trimtab.cli.audit.findings import Audit, AuditRow
from trimtab.cli.audit.prompts import Prompts, read_prompts
from trimtab.cli.audit.report import write_report
from trimtab.cli.audit.scoring import Scorer
from trimtab.cli.batch.measures import remarks, summarize
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.tasks import MODEL, Batch
from trimtab.cli.endpoints import KEY_VARIABLE, remote, server_root
from trimtab.cli.reports.page import ReportFile
from trimtab.cli.sending import run_blocking
from trimtab.errors import ModelError, RequestError
from trimtab.knobs import Knobs
from trimtab.local.loading import load, name_of
from trimtab.server.specs import ModelSpec

_NO_KNOBS = Knobs()


def audit(
    candidates: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    reference: str | os.PathLike[str],
    prompts: Prompts,
    knobs: Knobs = _NO_KNOBS,
    model: str | None = None,
    system: str | None = None,
    raw: bool = False,
    exact: bool = False,
    report: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Audit:
    """Compare models or servers' addresses with a reference. `model` is its name there, and `options` are `load`'s."""
    listed = [candidates] if isinstance(candidates, str | os.PathLike) else candidates
    sources = [os.fspath(source) for source in (reference, *listed)]
    _check(sources, model, options)
    file = None if report is None else ReportFile(Path(report), "audit")
    if file:
        file.check()

    with TemporaryDirectory(prefix="trimtab-audit-") as temporary:
        folder = Path(temporary)
        lines, count = read_prompts(prompts, folder, raw=raw, system=system)
        entrants = []
        for place, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
            batch = Batch(lines, knobs, {MODEL: [model if _is_address(source) else name]})
            entrants.append(Entrant(source, name, batch, count, folder / f"{place}.replies"))
        _examine(entrants, folder, options)
        answering = [entrant for entrant in entrants if entrant.run.tally.written == count]

        def by_line() -> Iterator[Sequence[Held]]:
            return zip(*(entrant.entries() for entrant in answering), strict=True)

        summaries = summarize([{MODEL: entrant.row.name} for entrant in answering], by_line(), exact=exact)
        found = Audit(entrants[0].row, [entrant.row for entrant in entrants[1:]], list(remarks(summaries, ())))
        for entrant, summary in zip(answering, summaries, strict=True):
            found.remarks += entrant.conclude(summary)
        if file:
            write_report(file, found, entrants[0].batch, summaries, by_line())
    return found


def _examine(entrants: Sequence[Entrant], folder: Path, options: dict[str, Any]) -> None:
    reference, *candidates = entrants
    servers = [candidate for candidate in candidates if _is_address(candidate.source)]
    files = [candidate for candidate in candidates if candidate not in servers]
    with load(reference.source, **options) as model:
        defaults = model.planner.defaults
        for server in servers:  # First, since an address is the likeliest thing to be wrong.
            server.answer(partial(remote, server.source))
        reference.answer_with(model)
        tally = reference.run.tally
        if tally.errors == tally.written:
            raise RequestError(f"the reference answers no prompt: {tally.failed.first or tally.unfinished.first}")
        scorer = Scorer(model)
        for server in servers:
            run_blocking(server.check_against(scorer))
        if not files:
            return
        baseline = Baseline(folder / "baseline", scorer, reference.entries())
        reference.row.tokens = baseline.tokens
        reference.row.figures = baseline.figures
    for candidate in files:
        try:
            with load(candidate.source, **{"preset": defaults, **options}) as model:
                candidate.answer_with(model)
                candidate.compare(Scorer(model), baseline)
        except ModelError as error:
            if len(candidates) == 1:
                raise
            candidate.row = AuditRow(candidate.row.name, "unknown", str(error))  # The others' work is kept.


def _check(sources: Sequence[str], model: str | None, options: dict[str, Any]) -> None:
    reference, *candidates = sources
    hosts = {urlsplit(server_root(source, "candidate")).netloc for source in filter(_is_address, candidates)}
    if not candidates or len(set(candidates)) < len(candidates):
        raise RequestError("give one or more candidates, and none twice")
    if _is_address(reference):
        raise RequestError("the reference must be a model, and not an address, since its logits are needed")
    if options.get("lora"):
        raise RequestError("an audit compares whole models, and takes no adapter")
    if model and not hosts:
        raise RequestError("--model is a name on a server, and no candidate is an address")
    if len(hosts) > 1 and os.environ.get(KEY_VARIABLE):
        raise RequestError(f"{KEY_VARIABLE} would go to several servers; audit each in a run of its own")
    for source in sources:
        if not _is_address(source):
            ModelSpec(source, source, options).check()


def _is_address(source: str) -> bool:
    return "://" in source


def _names(sources: Sequence[str]) -> list[str]:
    """Short, unless that would confuse two. An address loses any password and query."""

    def short(source: str) -> str:
        parts = urlsplit(source) if _is_address(source) else None
        return f"{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}" if parts else Path(name_of(source)).name

    are_distinct = len(set(map(short, sources))) == len(set(sources))
    first, *others = (short(source) if are_distinct or _is_address(source) else source for source in sources)
    return [f"{first} (reference)", *others]
