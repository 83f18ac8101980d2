"""A sweep's table for the terminal, and its report."""

from __future__ import annotations

import hashlib
import html
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from trimtab.cli.batch.measures import DIVERSITY, Summary, measures_in, remarks, summarize
from trimtab.cli.batch.output import Held, Output
from trimtab.cli.batch.side_by_side import side_by_side
from trimtab.cli.batch.tasks import MODEL, Batch, Setting, knobs_in
from trimtab.cli.reports.page import ReportFile
from trimtab.cli.reports.plots import plot

_SHOWN_LINES = 500  # A browser is slow with more.


@dataclass(frozen=True)
class _FirstReportFile(ReportFile):
    """Beside an output of version 1, a report may have only its heading to be known by."""

    marks: tuple[str, ...] = ()

    def is_own(self, head: str) -> bool:
        if 'name="sweep"' in head:
            return super().is_own(head)
        return all(mark in html.unescape(head) for mark in self.marks)


def report_file(path: Path, batch: Batch, output: Path) -> ReportFile:
    """Its identity outlasts added or mended lines, and a move of the whole folder. Raises if it cannot be written."""
    named = os.path.relpath(output.resolve(), path.resolve().parent)
    parts = [named, batch.lines.path.name, batch.sweep, batch.model, sorted(batch.knobs.to_dict().items())]
    identity = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
    marks = (f"<h1>Sweep of {', '.join(batch.sweep)}</h1>", f" lines of {batch.lines.path.name}")
    file = (
        _FirstReportFile(path, "sweep", identity, marks) if batch.version == 1 else ReportFile(path, "sweep", identity)
    )
    if path.resolve() == output.resolve():
        raise file.refusal()
    file.check()
    return file


def report_sweep(file: ReportFile, batch: Batch, output: Output, probed: Sequence[str], *, exact: bool) -> None:
    """`probed` is what the probe had to say."""
    summaries = summarize(batch.settings, output.by_line(batch), exact=exact)
    print_table(_table(summaries))
    notes = [*probed, *_sweep_remarks(summaries)]
    for note in notes:
        print(note, file=sys.stderr)
    _write_report(file, batch, output, summaries, notes)
    print(f"The report is {file.path}", file=sys.stderr)


def print_table(table: Table) -> None:
    """A narrow terminal wraps its lines, where Rich would cut the figures."""
    table.box = box.SIMPLE_HEAD
    table.show_edge = table.pad_edge = False
    Console(width=1000, markup=False, highlight=False, emoji=False).print(table)


def _table(summaries: Sequence[Summary]) -> Table:
    measures = measures_in(summaries)
    counts = ("replies", "failed") if any(summary.failed for summary in summaries) else ("replies",)
    shown = Table()
    for title in (*summaries[0].setting, *counts, *(measure.title for measure in measures)):
        shown.add_column(title, justify="right", no_wrap=True)
    for summary in summaries:
        figures = (measure.shown(summary.figures.get(measure)) for measure in measures)
        cells = (*summary.setting.values(), *(getattr(summary, name) for name in counts), *figures)
        shown.add_row(*map(str, cells))
    return shown


def _sweep_remarks(summaries: Sequence[Summary]) -> Iterator[str]:
    asked_for: dict[str, str] = {}
    pairs = ((summary.setting.get(MODEL), model) for summary in summaries for model in sorted(summary.models))
    for asked, answered in dict.fromkeys(pairs):
        if asked and (other := asked_for.setdefault(answered, asked)) != asked:
            yield f"Warning: {answered} answered for both {other} and {asked}, so their rows compare no models."
    measures = measures_in(summaries)
    yield from remarks(summaries, measures)
    if DIVERSITY not in measures:
        yield "Diversity needs several replies to one prompt, as -n 4 gives."


def _write_report(
    file: ReportFile, batch: Batch, output: Output, summaries: Sequence[Summary], notes: Sequence[str]
) -> None:
    knob = next((name for name in batch.sweep if name != MODEL), MODEL)
    series: dict[str, list[Summary]] = {}  # Each setting of the other knobs.
    for summary in summaries:
        series.setdefault(_label({name: value for name, value in summary.setting.items() if name != knob}), []).append(
            summary
        )
    plots = {}
    for measure in measures_in(summaries):
        figures = {name: [summary.figures.get(measure) for summary in each] for name, each in series.items()}
        plots[measure] = plot(measure, knob, batch.sweep[knob], figures)
    labels = [_label(summary.setting) for summary in summaries]
    file.write(
        "batch/report.html",
        swept=batch.sweep,
        knobs=_knobs_in_force(batch),
        models=sorted({model for summary in summaries for model in summary.models}),
        figures=[summary.figures for summary in summaries],
        measures=plots,
        remarks=notes,
        plots=plots,
        legend=list(series),
        **replies_part(batch, labels, summaries, output.by_line(batch)),
    )


def replies_part(
    batch: Batch, labels: Sequence[str], summaries: Sequence[Summary], lines: Iterable[Sequence[Held]]
) -> dict[str, Any]:
    """What the template needs to show the prompts and their replies."""
    exact = summaries[0].exact
    return {
        "lines": batch.lines,
        "line_count": summaries[0].replies + summaries[0].failed,
        "labels": labels,
        "summaries": summaries,
        "comparisons": [side_by_side(labels, entries, exact=exact) for entries in islice(lines, _SHOWN_LINES)],
    }


def _knobs_in_force(batch: Batch) -> Mapping[str, Any]:
    """Those of the command that some setting leaves as they are."""
    merged = [knobs_in(setting).over(batch.knobs).to_dict() for setting in batch.settings]
    given = batch.knobs.to_dict().items()
    return {
        knob: value
        for knob, value in given
        if knob not in batch.sweep and any(each.get(knob) == value for each in merged)
    }


def _label(setting: Setting) -> str:
    return " ".join(f"{knob}={value}" for knob, value in setting.items())
