"""`trimtab batch`."""

from __future__ import annotations

import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit

from trimtab.cli.flags import option, with_knob_flags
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
from trimtab.errors import RequestError
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.cli.batch.output import Output
    from trimtab.cli.batch.run import BatchRun, Opener
    from trimtab.cli.batch.tasks import Batch
    from trimtab.cli.endpoints import Endpoint

_UNFINISHED = 1  # Exit statuses.
_SOME_FAILED = 3
_INPUT_HELP = "One request to a line: OpenAI's batch format, a bare body, or a prompt."
_SWEEP_HELP = "Run every line with each of a knob's values, or on each of model=A,B. Repeat the flag for a grid."
SYSTEM_HELP = "The system message before each plain prompt."
RAW_HELP = "Continue each plain prompt, without the chat template."
EXACT_HELP = "A right reply is the expected answer, and no more."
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
    system: Annotated[str | None, option(help=SYSTEM_HELP)] = None,
    raw: Annotated[bool, option("--raw", help=RAW_HELP)] = False,
    preset: Annotated[str | None, option(help=PRESET_HELP, metavar="NAME|FILE")] = None,
    sweep: Annotated[list[str] | None, _sweep_option(_SWEEP_HELP, metavar="KNOB=A,B")] = None,
    report: Annotated[Path | None, _sweep_option("By default the output's name, with .html.", metavar="FILE")] = None,
    probe: Annotated[bool, _sweep_option("First check that a --server honours the swept knobs.")] = True,
    exact: Annotated[bool, option("--exact", help=EXACT_HELP)] = False,
    alias: Annotated[str | None, NO_ALIAS] = None,
    loading: dict[str, Any],
    knobs: Knobs,
) -> None:
    """Answer a file of requests. Run it again after an interruption, and it finishes the rest.

    Knob flags set defaults, which a line can override. A line without a seed gets one of its own, from --seed.
    """
    from trimtab.cli.batch.grid import read_grid
    from trimtab.cli.batch.lines import InputFile
    from trimtab.cli.batch.output import open_output, version_of
    from trimtab.cli.batch.run import BatchRun
    from trimtab.cli.batch.survey import survey
    from trimtab.cli.batch.tasks import MODEL, Batch
    from trimtab.cli.endpoints import in_process, remote, server_root
    from trimtab.local.loading import name_of
    from trimtab.server.specs import ModelSpec, specs_of_arguments

    log_to_stderr("%(message)s")
    if not sweep and report:
        raise RequestError("--report is for a --sweep")
    if server is not None:
        server_root(server)
        refuse_model_flags(loading, "--server has its own")
    elif timeout is not None:
        raise RequestError("--timeout is for a --server")
    knobs = over_preset(knobs, preset, strict=False)
    grid = read_grid(sweep or ())
    adapter, *other_adapters = loading["lora"] or [None]
    if other_adapters or (adapter and MODEL in grid):
        raise RequestError("a batch takes one adapter on one model; for more, give --server with a `trimtab serve`")
    if adapter:
        model = model or DEFAULT_MODEL
    name = adapter or (model if model is None or server else name_of(model))
    sources = {name: model}  # Of each model that the command names.
    if MODEL in grid and model:
        raise RequestError("--model names one model, and the sweep names others; give them all in the sweep")
    if MODEL in grid and server is None:
        specs = specs_of_arguments(grid[MODEL])
        for spec in specs:
            spec.check()
        sources = {spec.name: spec.source for spec in specs}
        grid[MODEL] = list(sources)
    job = Batch(InputFile(source, raw, system), knobs, grid, name, version_of(output))
    names_model = any(job.models)
    found = survey(job.lines, None if names_model or server else DEFAULT_MODEL)
    total = found.line_count * len(job.settings)
    if found.ambiguity and job.version > 1:  # An output of version 1 was begun with such lines, and goes on.
        raise RequestError(f"{source}: {found.ambiguity}")
    if found.other_model and model:
        print(f"warning: {adapter or '--model'} answers every line, though {found.other_model}", file=sys.stderr)
    elif found.other_model and not (server or names_model):
        advice = "give --model for all lines, or --server with a `trimtab serve` that has both"
        raise RequestError(f"{source}: {found.other_model}. A local batch loads one model: {advice}")
    if output.exists() and output.samefile(source):
        raise RequestError(f"the output would replace the input, {source}; name another file with --output")
    page = None
    if sweep:
        from trimtab.cli.batch.report import report_file, report_sweep
        from trimtab.cli.probe.sweeps import probing

        page = report_file(report or output.parent / f"{output.stem}.html", job, output)
    probed: list[str] = []  # What the probe has to say.

    def opener(named: str | None) -> AbstractAsyncContextManager[Endpoint]:
        chosen = sources.get(named, named) or found.first_model
        if server is not None:
            opening = remote(server, chosen, timeout)
            return probing(opening, job, chosen, probed) if sweep and probe else opening
        chosen = chosen or DEFAULT_MODEL
        return in_process(ModelSpec(name_of(chosen) if adapter else named or chosen, chosen, loading))

    with open_output(output) as written:
        run = BatchRun(job, written, total)
        if run.tally.finished:
            print(f"{output} already holds {run.tally.finished} of {total} replies.", file=sys.stderr)
        if run.tally.finished < total:
            _finish(run, opener, concurrency, total)
        tally = run.tally
        if page:
            report_sweep(page, job, written, probed, exact=exact)
        elif found.expects_answers:
            _print_accuracy(job, written, exact=exact)
    print(f"{tally.written - tally.errors} of {total} requests were answered, in {output}", file=sys.stderr)
    for remark in tally.remarks():
        print(remark, file=sys.stderr)
    if tally.errors:
        raise Exit(_UNFINISHED if tally.unfinished.count else _SOME_FAILED)


def _finish(run: BatchRun, opener: Opener, concurrency: int | None, total: int) -> None:
    try:
        run.finish(opener, concurrency)
    except BaseException:
        if run.finished:
            print(f"Stopped after {run.finished} of {total}. Run it again for the rest.", file=sys.stderr)
        raise


def _print_accuracy(job: Batch, output: Output, *, exact: bool) -> None:
    from trimtab.cli.batch.measures import ACCURACY, remarks, summarize

    lines = ([held] for held in output.held(job.tasks()) if held[0].line.expected)
    [summary] = summarize(job.settings, lines, exact=exact)
    if mean := summary.means.get(ACCURACY):
        print(f"accuracy {ACCURACY.shown(mean.figure)}, over the {mean.count} answered lines that expect an answer")
        for remark in remarks([summary], ()):
            print(remark, file=sys.stderr)
