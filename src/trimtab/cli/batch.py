"""`trimtab batch`."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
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
    from trimtab.batch.output import Output
    from trimtab.batch.tasks import Batch, Task
    from trimtab.endpoints import Endpoint

_SOME_FAILED = 3  # An exit status.
_MOST_SETTINGS = 256
_INPUT_HELP = "One request to a line: OpenAI's batch format, a bare body, or a prompt."
_SWEEP_HELP = "Run every line with each of a knob's values. Repeat the flag for a grid."
_CONCURRENCY_HELP = "Requests in flight. By default twice the slots, and at least 16 for a server."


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

    Knob flags set defaults, which a line can override. A line without a seed gets --seed plus its index.
    """
    from trimtab.batch.lines import InputFile
    from trimtab.batch.output import open_output
    from trimtab.batch.tasks import Batch
    from trimtab.endpoints import in_process, remote, server_root
    from trimtab.loading import name_of
    from trimtab.server.specs import ModelSpec

    log_to_stderr("%(message)s")
    if raw and system is not None:
        raise RequestError("--system needs a chat, and --raw makes none")
    if not sweep and (report or exact):
        raise RequestError("--report and --exact are for a --sweep")
    report = report or output.with_suffix(".html")
    if sweep and report.resolve() in (source.resolve(), output.resolve()):
        raise RequestError(f"the report would replace {report}; name another file with --report")
    if server is not None:
        server_root(server)
        refuse_model_flags(loading, "--server has its own")
    knobs = over_preset(knobs, preset, strict=False)
    name = model if model is None or server else name_of(model)
    job = Batch(InputFile(source, raw, system), knobs, _grid(sweep or ()), name)
    total = job.lines.count() * len(job.settings)

    with open_output(output) as written:
        tasks = job.tasks()
        written.skip_finished(tasks)
        if written.tally.done:
            print(f"{output} already holds {written.tally.done} of {total} replies.", file=sys.stderr)
        if written.tally.done < total:
            chosen = model or _named_model(job)
            if server is None:
                chosen = chosen or DEFAULT_MODEL
                endpoint = in_process(ModelSpec(name_of(chosen), chosen, loading))
            else:
                endpoint = remote(server, os.environ.get("TRIMTAB_API_KEY"), chosen)
            _send(tasks, endpoint, concurrency, written, total)
    if sweep:
        _summarize(job, output, report, exact=exact)
    tally = written.tally
    print(f"{tally.done - tally.failed} of {total} requests were answered, in {output}", file=sys.stderr)
    for remark in tally.remarks():
        print(remark, file=sys.stderr)
    if tally.failed:
        raise Exit(_SOME_FAILED)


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


def _named_model(job: Batch) -> str | None:
    """Without --model, the one that the first readable line names."""
    first = next((line.body for line in job.lines if not line.fault), {})
    named = first.get("model")
    return named if isinstance(named, str) and named else None


def _send(
    tasks: Iterator[Task],
    opening: AbstractAsyncContextManager[Endpoint],
    concurrency: int | None,
    output: Output,
    total: int,
) -> None:
    import asyncio

    from trimtab.batch.output import answered
    from trimtab.batch.progress import showing_progress
    from trimtab.batch.sending import run_in_order

    async def send() -> None:
        async with opening as endpoint, showing_progress(output.tally, total):
            await run_in_order(tasks, partial(answered, endpoint), concurrency or endpoint.concurrency, output.write)

    try:
        asyncio.run(send())
    finally:
        if 0 < output.tally.done < total:
            print(f"Stopped after {output.tally.done} of {total}. Run it again for the rest.", file=sys.stderr)


def _summarize(job: Batch, output: Path, report: Path, *, exact: bool) -> None:
    from rich.console import Console

    from trimtab.batch.measures import summarize
    from trimtab.batch.report import results, table, write_report

    summaries = summarize(job.settings, results(job, output), exact=exact)
    Console(width=1000).print(table(summaries))  # A narrow terminal wraps the lines, where Rich would cut the figures.
    write_report(report, job, output, summaries)
    print(f"The report is {report}", file=sys.stderr)
