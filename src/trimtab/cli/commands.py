"""The subcommands. Each imports what is heavy only when it runs."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from trimtab.cli.batch import batch
from trimtab.cli.build_engine import build_engine
from trimtab.cli.explain import explain
from trimtab.cli.replay import replay
from trimtab.cli.run import run
from trimtab.cli.serve import serve
from trimtab.cli.translate import translate
from trimtab.errors import KnobError, RequestError, TrimtabError
from trimtab.version import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"auto_envvar_prefix": "TRIMTAB"})(serve)
for command in (run, batch, replay, explain, translate, build_engine):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trimtab {VERSION}")
        raise typer.Exit


@app.callback()
def _trimtab(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Everything between an LLM request and its next token."""


def dispatch(arguments: list[str] | None) -> None:
    try:
        app(arguments, prog_name="trimtab")
    except TrimtabError as error:
        lines = error.faults if isinstance(error, KnobError) else [error]
        for line in lines:
            print(f"error: {line}", file=sys.stderr)
        sys.exit(2 if isinstance(error, RequestError) else 1)
