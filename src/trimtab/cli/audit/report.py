"""An audit's findings for the terminal, and its report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.table import Table

from trimtab.cli.audit.findings import Audit
from trimtab.cli.batch.measures import Summary
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.report import print_table, replies_part
from trimtab.cli.batch.tasks import MODEL, Batch
from trimtab.cli.reports.page import ReportFile
from trimtab.cli.reports.plots import plot
from trimtab.cli.tables import printable


def print_findings(found: Audit) -> None:
    """A column for each model, under a number, since names are long."""
    table = Table("", "better")
    for number, row in enumerate(found.rows):
        table.add_column(f"{f'[{number}]' if number else 'reference'}\n{row.quantization}", justify="right")
    for measure in found.measures:
        table.add_row(measure.title, measure.better, *(measure.shown(row.figures.get(measure)) for row in found.rows))
    print_table(table)
    verdicts = (
        f"[{number}] {row.name}: {row.verdict}, over {row.tokens} tokens: {row.reason}"
        for number, row in enumerate(found.candidates, 1)
    )
    for line in ("", *found.remarks, *verdicts):
        print(printable(line))


def write_report(
    file: ReportFile, found: Audit, batch: Batch, summaries: Sequence[Summary], lines: Iterable[Sequence[Held]]
) -> None:
    """`summaries` are of the models that answered."""
    labels = [summary.setting[MODEL] for summary in summaries]
    rows = [row for row in found.rows if row.name in labels]
    plots = {}
    for measure in found.measures:
        figures = {row.name: row.figures[measure] for row in rows if measure in row.figures}
        if len({figure.value for figure in figures.values()}) > 1:
            plots[measure] = plot(measure, MODEL, list(figures), {"": list(figures.values())})
    file.write(
        "audit/report.html",
        found=found,
        rows=rows,
        knobs=batch.knobs.to_dict(),
        figures=[row.figures for row in rows],
        measures=found.measures,
        remarks=found.remarks,
        plots=plots,
        legend=[""],
        **replies_part(batch, labels, summaries, lines),
    )
