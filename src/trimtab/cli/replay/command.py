"""`trimtab replay`."""

from __future__ import annotations

from collections.abc import Iterator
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
    from trimtab.cli.replay.reading import Entry
    from trimtab.server.specs import ModelSpec
    from trimtab.server.transcript import RecordedModel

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

    from trimtab.cli.endpoints import in_process, remote, server_root
    from trimtab.cli.replay.reading import read_recording, snapshot, without_repeats
    from trimtab.cli.replay.session import Session

    log_to_stderr("%(message)s")
    if server is not None:
        server_root(server)
        refuse_model_flags(loading, "--server has its own")
        if model or preset or knobs.to_dict():
            raise RequestError("--model, --preset and knob flags are for a local model, and --server has its own")
    knobs = over_preset(knobs, preset, strict=False)

    typed = [name for name in loading if getattr(command.get_parameter_source(name), "name", "") == "COMMANDLINE"]
    options = changed_options(loading) | {name: loading[name] for name in typed}
    session = Session()
    with snapshot(recording) as file:

        def entries(*, warns: bool = False) -> Iterator[Entry]:
            every = read_recording(file, warns=warns)
            if wanted is None:
                return without_repeats(every)
            return (entry for entry in every if wanted in (entry[1].id, entry[1].reply_id))

        models: list[RecordedModel] = []
        for recorded, _ in entries(warns=True):
            if recorded not in models:
                models.append(recorded)
        if not models:
            raise RequestError(f"{recording}: holds no request" + (f" with the id {brief(wanted)}" if wanted else ""))
        # Those that cannot be loaded come last, so that all the others are replayed.
        for each in sorted(models, key=lambda each: _loading_of(each, models) is None):
            if server is None:
                spec = _spec(each, _loading_of(each, models), model)
                defaults = knobs if preset is not None else knobs.over(spec.knobs)
                endpoint = in_process(replace(spec, options={**spec.options, **options}, knobs=defaults))
            else:
                endpoint = remote(server)
            requests = (request for recorded, request in entries() if recorded == each)
            asyncio.run(session.replay(each, requests, endpoint))
    print(session.summary())
    if session.different:
        raise Exit(_SOME_DIFFER)


def _loading_of(recorded: RecordedModel, models: list[RecordedModel]) -> dict[str, Any] | None:
    """One whose line was lost is loaded as the recording's other model of that name."""
    namesakes = (other.loading for other in models if other.name == recorded.name and other.loading)
    return recorded.loading if recorded.setup else next(namesakes, None)


def _spec(recorded: RecordedModel, loading: dict[str, Any] | None, source: str | None) -> ModelSpec:
    from trimtab.server.specs import ModelSpec, spec_of_data

    name = brief(recorded.name)
    if loading is not None:
        spec = spec_of_data(recorded.name, loading)
        return replace(spec, source=source or spec.source)
    if recorded.setup:
        raise RequestError(f"{name} was recorded by a gateway, so replaying it needs --server")
    if source is None:
        raise RequestError(f"the recording has lost the line that says how to load {name}; give --model or --server")
    return ModelSpec(recorded.name, source)
