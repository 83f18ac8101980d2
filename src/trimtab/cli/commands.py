"""The subcommands. Each imports what is heavy only when it runs."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from trimtab.cli.help import PagedCommand
from trimtab.errors import KnobError, RequestError, TrimtabError
from trimtab.version import VERSION

# Each is a function in the module of its name, with underscores for the dashes.
_COMMANDS = (
    "serve",
    "run",
    "list",
    "pull",
    "rm",
    "batch",
    "replay",
    "audit",
    "probe",
    "explain",
    "translate",
    "build-engine",
)
# To Click, \b keeps a paragraph's lines as they are.
_EXAMPLES = """\b
To start, chat with a small model, or serve it with a playground:
  trimtab run HuggingFaceTB/SmolLM2-135M-Instruct
  trimtab serve HuggingFaceTB/SmolLM2-135M-Instruct
"""


def application(commands: Sequence[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        epilog=_EXAMPLES,
        rich_markup_mode=None,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )
    app.callback()(_trimtab)
    for command in commands:
        name = command.replace("-", "_")
        settings = {"auto_envvar_prefix": "TRIMTAB"} if command == "serve" else None
        function = getattr(import_module(f"trimtab.cli.{name}"), name)
        summary = inspect.cleandoc(function.__doc__ or "").partition("\n")[0]  # Click would cut it short.
        app.command(cls=PagedCommand, short_help=summary, context_settings=settings)(function)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trimtab {VERSION}")
        raise typer.Exit


def _trimtab(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Everything between an LLM request and its next token."""


def dispatch(arguments: list[str] | None) -> None:
    """Only the command that is named is built, since several have a hundred flags."""
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    named = [command for command in _COMMANDS if command == arguments[0]]
    try:
        application(named or _COMMANDS)(arguments, prog_name="trimtab")
    except TrimtabError as error:
        lines = error.faults if isinstance(error, KnobError) else [error]
        for line in lines:
            print(f"error: {line}", file=sys.stderr)
        sys.exit(2 if isinstance(error, RequestError) else 1)
