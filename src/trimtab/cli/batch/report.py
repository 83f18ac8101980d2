"""A sweep's table for the terminal, and its report: one HTML file with no script, which loads nothing else."""

from __future__ import annotations

import hashlib
import html
import json
import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from rich import box
from rich.table import Table
from rich.text import Text

from trimtab.cli.batch import plots
from trimtab.cli.batch.entries import Entry
from trimtab.cli.batch.lines import Line
from trimtab.cli.batch.measures import Sample, Summary, measures_in, remarks, samples_in
from trimtab.cli.batch.output import Output
from trimtab.cli.batch.tasks import Batch, BatchTask
from trimtab.cli.writing import hidden_beside, replacing
from trimtab.errors import RequestError

_SHOWN_LINES = 500  # A browser is slow with more, and the output file has them all.
_HEAD_BYTES = 2**13


class _Cell(NamedTuple):
    texts: list[tuple[Sample, bool | None]]  # Each choice, and whether it is right, if an answer is expected.
    seed: int | None  # As the reply reports it: one that was sent may not have been used.
    error: str | None


class _Row(NamedTuple):
    line: Line
    prompt: str
    seed: object
    cells: list[_Cell]


def table(summaries: Sequence[Summary]) -> Table:
    measures = measures_in(summaries)
    counts = ("replies", "failed") if any(summary.failed for summary in summaries) else ("replies",)
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in (*summaries[0].setting, *counts, *(measure.title for measure in measures)):
        shown.add_column(title, justify="right", no_wrap=True)
    for summary in summaries:
        cells = (*summary.setting.values(), *(getattr(summary, name) for name in counts), *map(summary.cell, measures))
        shown.add_row(*(Text(str(cell)) for cell in cells))
    return shown


def check_report_path(path: Path, batch: Batch, output: Path) -> None:
    """Raises unless the report can be written, and would replace nothing but this same sweep's report."""
    try:
        is_free = not path.exists() or (path.is_file() and _is_replaceable(path, batch, output))
        if not is_free or path.resolve() == output.resolve():
            raise RequestError(f"the report would replace {path}; delete that, or name another file with --report")
        trial = hidden_beside(path, "new")
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise RequestError(f"cannot write {path}: {error.strerror}") from None


def _is_replaceable(path: Path, batch: Batch, output: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    if batch.version == 1 and 'name="sweep"' not in head:  # Its reports have only their heading to be known by.
        marks = (f"<h1>Sweep of {', '.join(batch.sweep)}</h1>", f" lines of {batch.lines.path.name}")
        return not head or all(mark in html.unescape(head) for mark in marks)
    return not head or f'<meta name="sweep" content="{_identity(path, batch, output)}">' in head


def _identity(path: Path, batch: Batch, output: Path) -> str:
    """It outlasts added or mended lines, and a move of the whole folder."""
    named = os.path.relpath(output.resolve(), path.resolve().parent)
    parts = [named, batch.lines.path.name, batch.sweep, batch.model, sorted(batch.knobs.to_dict().items())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def write_report(path: Path, batch: Batch, output: Output, summaries: Sequence[Summary]) -> None:
    check_report_path(path, batch, output.path)  # A run may take days.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    measures = measures_in(summaries)
    page = template.generate(
        identity=_identity(path, batch, output.path),
        batch=batch,
        models=sorted({model for summary in summaries for model in summary.models}),
        output=output.path.name,
        line_count=summaries[0].replies + summaries[0].failed,
        shown_lines=_SHOWN_LINES,
        summaries=summaries,
        measures=measures,
        remarks=remarks(summaries),
        plots=[plots.plot(measure, summaries) for measure in measures],
        legend=plots.series_labels(summaries),
        area=plots,
        rows=islice(_rows(batch, output, exact=summaries[0].exact), _SHOWN_LINES),
    )
    with replacing(path) as file:
        file.writelines(piece.encode(errors="replace") for piece in page)


def _rows(batch: Batch, output: Output, *, exact: bool) -> Iterator[_Row]:
    for line, group in groupby(output.held(batch.tasks()), lambda held: held[0].line):
        held = list(group)
        cells = [_cell(task, entry, exact=exact) for task, entry in held]
        seeds = {cell.seed for cell in cells if cell.texts}
        yield _Row(line, _prompt_text(line.body), seeds.pop() if len(seeds) == 1 else None, cells)


def _cell(task: BatchTask, entry: Entry, *, exact: bool) -> _Cell:
    expected = task.line.expected
    texts = [
        (sample, sample.is_right(expected, exact=exact) if expected else None) for sample in samples_in(task, entry)
    ]
    seed = entry["response"]["body"].get("seed") if texts else None
    return _Cell(texts, seed, entry["error"] and entry["error"]["message"])


def _prompt_text(body: dict[str, Any]) -> str:
    """A completion's prompt, or a chat's last message."""
    prompt = body.get("messages") or body.get("prompt") or ""
    if isinstance(prompt, list) and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
