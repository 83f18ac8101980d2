"""`trimtab batch`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from trimtab.cli.flags import knob_value, option, with_knob_flags
from trimtab.cli.foreign import NO_ALIAS
from trimtab.cli.loading import (
    DEFAULT_MODEL,
    MODEL_HELP,
    PRESET_HELP,
    SERVER_HELP,
    log_to_stderr,
    over_preset,
    refuse_model_flags,
    with_model_flags,
)
from trimtab.errors import RequestError, bad_field
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.cli.batch.output import Output
    from trimtab.cli.batch.run import BatchRun
    from trimtab.cli.batch.tasks import Batch
    from trimtab.cli.endpoints import Endpoint

_UNFINISHED = 1  # Exit statuses.
_SOME_FAILED = 3
_MOST_SETTINGS = 256
_INPUT_HELP = "One request to a line: OpenAI's batch format, a bare body, or a prompt."
_SWEEP_HELP = "Run every line with each of a knob's values. Repeat the flag for a grid."
_CONCURRENCY_HELP = "Requests in flight. By default twice the slots, and at least 16 for a server."
_TIMEOUT_HELP = "How long a server may take over a reply. By default 1800, or 60 if it answers nothing at all."


def _sweep_option(words: str, *spellings: str, **more: Any) -> Any:
    return option(*spellings, help=words, rich_help_panel="Sweep", **more)


@with_knob_flags
@with_model_flags
def batch(
    source: Annotated[Path, Argument(help=_INPUT_HELP, metavar="INPUT")],
    *,
    output: Annotated[Path, option("--output", "-o", help="Where the replies go, in order.", metavar="FILE")],
    model: Annotated[str | None, option(help=f"{MODEL_HELP} With --server, its name there.")] = None,
    server: Annotated[str | None, option(help=SERVER_HELP, metavar="URL")] = None,
    concurrency: Annotated[int | None, option(help=_CONCURRENCY_HELP, min=1, max=1024)] = None,
    timeout: Annotated[float | None, option(help=_TIMEOUT_HELP, min=0.001, metavar="SECONDS")] = None,
    system: Annotated[str | None, option(help="The system message before each plain prompt.")] = None,
    raw: Annotated[bool, option("--raw", help="Continue each plain prompt, without the chat template.")] = False,
    preset: Annotated[str | None, option(help=PRESET_HELP, metavar="NAME|FILE")] = None,
    sweep: Annotated[list[str] | None, _sweep_option(_SWEEP_HELP, metavar="KNOB=A,B")] = None,
    report: Annotated[Path | None, _sweep_option("By default the output's name, with .html.", metavar="FILE")] = None,
    exact: Annotated[bool, _sweep_option("A right reply is the expected answer, and no more.", "--exact")] = False,
    alias: Annotated[str | None, NO_ALIAS] = None,
    loading: dict[str, Any],
    knobs: Knobs,
) -> None:
    """Answer a file of requests. Run it again after an interruption, and it finishes the rest.

    Knob flags set defaults, which a line can override. A line without a seed gets one of its own, from --seed.
    """
    from trimtab.cli.batch.lines import InputFile
    from trimtab.cli.batch.output import open_output, version_of
    from trimtab.cli.batch.report import check_report_path
    from trimtab.cli.batch.run import BatchRun
    from trimtab.cli.batch.survey import survey
    from trimtab.cli.batch.tasks import Batch
    from trimtab.cli.endpoints import in_process, remote, server_root
    from trimtab.local.loading import name_of
    from trimtab.server.specs import ModelSpec

    log_to_stderr("%(message)s")
    if raw and system is not None:
        raise RequestError("--system needs a chat, and --raw makes none")
    if not sweep and (report or exact):
        raise RequestError("--report and --exact are for a --sweep")
    if server is not None:
        server_root(server)
        refuse_model_flags(loading, "--server has its own")
    elif timeout is not None:
        raise RequestError("--timeout is for a --server")
    knobs = over_preset(knobs, preset, strict=False)
    name = model if model is None or server else name_of(model)
    job = Batch(InputFile(source, raw, system), knobs, _grid(sweep or ()), name, version_of(output))
    found = survey(job.lines, None if model or server else DEFAULT_MODEL)
    total = found.line_count * len(job.settings)
    if found.ambiguity and job.version > 1:  # An output of version 1 was begun with such lines, and goes on.
        raise RequestError(f"{source}: {found.ambiguity}")
    if found.other_model and model:
        print(f"warning: --model answers every line, though {found.other_model}", file=sys.stderr)
    elif found.other_model and not server:
        advice = "give --model for all lines, or --server with a `trimtab serve` that has both"
        raise RequestError(f"{source}: {found.other_model}. A local batch loads one model: {advice}")
    if output.exists() and output.samefile(source):
        raise RequestError(f"the output would replace the input, {source}; name another file with --output")
    report = report or output.parent / f"{output.stem}.html"
    if sweep:
        check_report_path(report, job, output)

    with open_output(output) as written:
        run = BatchRun(job, written, total)
        if run.tally.finished:
            print(f"{output} already holds {run.tally.finished} of {total} replies.", file=sys.stderr)
        if run.tally.finished < total:
            chosen = model or found.first_model
            if server is None:
                chosen = chosen or DEFAULT_MODEL
                endpoint = in_process(ModelSpec(name or chosen, chosen, loading))
            else:
                endpoint = remote(server, chosen, timeout)
            _finish(run, endpoint, concurrency, total)
        tally = run.tally
        if sweep:
            _summarize(job, written, report, exact=exact)
    print(f"{tally.written - tally.errors} of {total} requests were answered, in {output}", file=sys.stderr)
    for remark in tally.remarks():
        print(remark, file=sys.stderr)
    if tally.errors:
        raise Exit(_UNFINISHED if tally.unfinished.count else _SOME_FAILED)


def _grid(sweeps: Sequence[str]) -> dict[str, list[Any]]:
    """Each swept knob, under its own name, with its checked values."""
    grid: dict[str, list[Any]] = {}
    size = 1
    for sweep in sweeps:
        key, _, listed = sweep.partition("=")
        key = key.strip().replace("-", "_")
        checked = [Knobs(**{key: value}).to_dict() for value in _values(key, listed)]
        if not checked or not all(checked):
            raise bad_field("--sweep", sweep, "must be KNOB=VALUE,VALUE, as in temperature=0.6,0.9")
        [name] = checked[0]
        if name in grid:
            raise bad_field("--sweep", sweep, f"sweeps {name} a second time")
        grid[name] = [each[name] for each in checked]
        if len(set(map(str, grid[name]))) < len(checked):
            raise bad_field("--sweep", sweep, "holds a value twice")
        size *= len(checked)
    if size > _MOST_SETTINGS:
        raise RequestError(f"the sweep has {size} settings, and the most is {_MOST_SETTINGS}")
    return grid


def _values(key: str, listed: str) -> list[Any]:
    """Values that hold commas themselves are written as JSON."""
    if listed.lstrip().startswith(("[", "{", '"')):
        try:
            return list(json.loads(f"[{listed}]"))
        except ValueError as error:
            raise bad_field("--sweep", listed, f"is not JSON values with commas between them: {error}") from None
    return [knob_value(key, text.strip()) for text in listed.split(",") if text.strip()]


def _finish(run: BatchRun, opening: AbstractAsyncContextManager[Endpoint], concurrency: int | None, total: int) -> None:
    import asyncio

    try:
        asyncio.run(run.finish(opening, concurrency))
    except BaseException:
        if run.finished:
            print(f"Stopped after {run.finished} of {total}. Run it again for the rest.", file=sys.stderr)
        raise


def _summarize(job: Batch, output: Output, report: Path, *, exact: bool) -> None:
    from rich.console import Console

    from trimtab.cli.batch.measures import remarks, summarize
    from trimtab.cli.batch.report import table, write_report

    summaries = summarize(job.settings, output.held(job.tasks()), exact=exact)
    Console(width=1000).print(table(summaries))  # A narrow terminal wraps the lines, where Rich would cut the figures.
    for remark in remarks(summaries):
        print(remark, file=sys.stderr)
    write_report(report, job, output, summaries)
    print(f"The report is {report}", file=sys.stderr)
