"""A sweep's table for the terminal, and its report: one HTML file with no script, which loads nothing else."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from rich import box
from rich.table import Table
from rich.text import Text

from trimtab.batch import plots
from trimtab.batch.lines import Line
from trimtab.batch.measures import Summary, is_right, measures_in, samples_in
from trimtab.batch.output import Entry, read_entries
from trimtab.batch.tasks import Batch, Task
from trimtab.errors import TrimtabError

_SHOWN_LINES = 500  # A browser is slow with more, and the output file has them all.


class _Cell(NamedTuple):
    texts: list[tuple[str, bool | None]]  # Each choice, and whether it is right, if an answer is expected.
    error: str | None


class _Row(NamedTuple):
    line: Line
    prompt: str
    seed: object
    cells: list[_Cell]


def results(batch: Batch, output: Path) -> Iterator[tuple[Task, Entry]]:
    return zip(batch.tasks(), read_entries(output), strict=False)


def table(summaries: Sequence[Summary]) -> Table:
    measures = measures_in(summaries)
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in (*summaries[0].setting, "replies", *(measure.title for measure in measures)):
        shown.add_column(title, justify="right", no_wrap=True)
    for summary in summaries:
        cells = (*summary.setting.values(), summary.replies, *map(summary.cell, measures))
        shown.add_row(*(Text(str(cell)) for cell in cells))
    return shown


def write_report(path: Path, batch: Batch, output: Path, summaries: Sequence[Summary]) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    measures = measures_in(summaries)
    replies = (entry["response"]["body"] for entry in read_entries(output) if not entry["error"])
    page = template.generate(
        batch=batch,
        model=next((reply.get("model") for reply in replies), None),
        output=output.name,
        line_count=summaries[0].replies + summaries[0].failed,
        shown_lines=_SHOWN_LINES,
        summaries=summaries,
        measures=measures,
        plots=[plots.plot(measure, summaries) for measure in measures],
        legend=plots.series_labels(summaries),
        area=plots,
        rows=islice(_rows(batch, output, exact=summaries[0].exact), _SHOWN_LINES),
    )
    try:
        with path.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(page)
    except OSError as error:
        raise TrimtabError(f"cannot write {path}: {error.strerror}") from None


def _rows(batch: Batch, output: Path, *, exact: bool) -> Iterator[_Row]:
    for _, group in groupby(results(batch, output), lambda result: result[0].line.index):
        tasks, entries = zip(*group, strict=True)
        line = tasks[0].line
        seed = None if "seed" in batch.sweep else tasks[0].body.get("seed")
        yield _Row(line, _prompt_text(line.body), seed, [_cell(entry, line, exact=exact) for entry in entries])


def _cell(entry: Entry, line: Line, *, exact: bool) -> _Cell:
    texts = [
        (sample.text, is_right(sample.text, line.expected, exact=exact) if line.expected else None)
        for sample in samples_in(entry)
    ]
    return _Cell(texts, entry["error"] and entry["error"]["message"])


def _prompt_text(body: dict[str, Any]) -> str:
    """A completion's prompt, or a chat's last message."""
    prompt = body.get("messages") or body.get("prompt") or ""
    if isinstance(prompt, list) and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False)
