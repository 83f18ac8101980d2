"""`trimtab replay`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Exit

from trimtab.cli.flags import option, with_knob_flags
from trimtab.cli.loading import (
    SERVER_HELP,
    changed_options,
    log_to_stderr,
    over_preset,
    refuse_model_flags,
    with_model_flags,
)
from trimtab.errors import RequestError, brief
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.server.recording import RecordedModel, RecordedRequest
    from trimtab.server.specs import ModelSpec

_SOME_DIFFER = 3  # An exit status.


@with_knob_flags
@with_model_flags
def replay(
    command: Context,
    recording: Annotated[Path, Argument(help="A file of trimtab serve --record.", metavar="FILE")],
    wanted: Annotated[str | None, Argument(help="One request's id, or its reply's.", metavar="[ID]")] = None,
    *,
    server: Annotated[str | None, option(help=SERVER_HELP, metavar="URL")] = None,
    model: Annotated[str | None, option(help="Load this model in place of the recorded one.")] = None,
    preset: Annotated[str | None, option(help="In place of the recorded defaults.", metavar="NAME|FILE")] = None,
    loading: dict[str, Any],
    knobs: Knobs,
) -> None:
    """Make recorded requests again, and say whether their tokens are the same, or where and why they are not.

    Without --server, each model is loaded as it was recorded, except for the flags that are given here.
    """
    import asyncio

    from trimtab.endpoints import in_process, remote, server_root
    from trimtab.replay.reading import read_recording
    from trimtab.replay.session import Session

    log_to_stderr("%(message)s")
    if server is not None:
        server_root(server)
        refuse_model_flags(loading, "--server has its own")
        if model or preset or knobs.to_dict():
            raise RequestError("--model, --preset and knob flags are for a local model, and --server has its own")
    knobs = over_preset(knobs, preset, strict=False)

    def requests(damaged: Callable[[int], None] | None = None) -> Iterator[tuple[RecordedModel, RecordedRequest]]:
        for recorded, request in read_recording(recording, damaged):
            if wanted in (None, request.id, request.reply_id):
                yield recorded, request

    models: list[RecordedModel] = []
    for recorded, _ in requests(lambda line: print(f"warning: line {line} is damaged, and skipped", file=sys.stderr)):
        if recorded not in models:
            models.append(recorded)
    if not models:
        raise RequestError(f"{recording}: holds no request" + (f" with the id {brief(wanted)}" if wanted else ""))

    typed = [name for name in loading if getattr(command.get_parameter_source(name), "name", "") == "COMMANDLINE"]
    options = changed_options(loading) | {name: loading[name] for name in typed}
    session = Session()
    for each in models:
        if server is None:
            endpoint = in_process(_spec(each, model, options, knobs, whole=preset is not None))
        else:
            endpoint = remote(server, os.environ.get("TRIMTAB_API_KEY"))
        asyncio.run(session.replay(each, (request for recorded, request in requests() if recorded == each), endpoint))
    print(session.summary())
    if session.different:
        raise Exit(_SOME_DIFFER)


def _spec(
    recorded: RecordedModel, source: str | None, options: dict[str, Any], knobs: Knobs, *, whole: bool
) -> ModelSpec:
    """`knobs` replace the recorded defaults if they are `whole`, and else rank above them."""
    from trimtab.server.specs import spec_of_data

    if recorded.loading is None:
        raise RequestError(f"{recorded.name} was recorded by a gateway, so replaying it needs --server")
    spec = spec_of_data(recorded.name, recorded.loading)
    return replace(
        spec,
        source=source or spec.source,
        options={**spec.options, **options},
        knobs=knobs if whole else knobs.over(spec.knobs),
    )
