"""`trimtab serve`."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context

from trimtab.apis import UPSTREAM_NAMES
from trimtab.cli.flags import flag, flag_group, option, with_knob_flags
from trimtab.cli.loading import (
    DEFAULT_MODEL,
    MODEL_HELP,
    PRESET_HELP,
    log_to_stderr,
    over_preset,
    refuse_model_flags,
    with_model_flags,
)
from trimtab.core.durations import seconds_in
from trimtab.errors import RequestError
from trimtab.knobs import Knobs
from trimtab.knobs.names import nearest
from trimtab.server.limits import Limits

if TYPE_CHECKING:
    from trimtab.server.specs import ModelSpec

_API_KEY_HELP = "Require a key; repeat it for callers who share nothing. TRIMTAB_API_KEY hides keys from ps."
_KEEP_ALIVE_HELP = "How long an idle model stays loaded; -1 is for ever. With several, 5m by default."
_MODEL_HELP = f"{MODEL_HELP} NAME=MODEL names it. For a gateway, its name upstream. Or else a file of models."
_TRUNCATE_HELP = "Cut a text to embed that is past the context, unless its request says not to."
_UPSTREAM_HELP = f"Its API: {', '.join(UPSTREAM_NAMES)}."
_NO_SEEDS_HELP = "Send the upstream no seed that nobody asked for. It may be faster; such replies do not repeat."
_with_limit_flags = flag_group(
    "limits",
    [
        flag(f"limit_{limit.name}", int, limit.default, help=limit.metadata["counts"], rich_help_panel="Limits")
        for limit in fields(Limits)
    ],
    lambda flags: Limits(**{name.removeprefix("limit_"): value for name, value in flags.items()}),
)


def _option(panel: str, words: str, *spellings: str, **more: Any) -> Any:
    return option(*spellings, help=words, rich_help_panel=panel, **more)


@with_knob_flags
@_with_limit_flags
@with_model_flags
def serve(
    command: Context,
    model: Annotated[
        list[str] | None, Argument(help=_MODEL_HELP, metavar="[MODEL]...", show_default=DEFAULT_MODEL)
    ] = None,
    *,
    host: Annotated[str, _option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "0 takes any free port.", min=0, max=65535)] = 8080,
    preset: Annotated[str | None, _option("Server", PRESET_HELP, metavar="NAME|FILE")] = None,
    strict: Annotated[bool, _option("Server", "Make every warning an error.", "--strict")] = False,
    drain_seconds: Annotated[int, _option("Server", "How long requests may go on after SIGTERM.", min=0)] = 25,
    log_prompts: Annotated[bool, _option("Server", "Log each request's body.", "--log-prompts")] = False,
    verbose: Annotated[bool, _option("Server", "Log probes and the engine's own messages.", "--verbose")] = False,
    record: Annotated[Path | None, _option("Server", "Keep requests here, for trimtab replay.", metavar="FILE")] = None,
    store: Annotated[bool, _option("Server", "Keep the Responses API's conversations in memory.")] = True,
    alias: Annotated[str | None, _option("Models", "The one model's name.", "--alias", "--served-model-name")] = None,
    model_flag: Annotated[str | None, option("--model", "-m", hidden=True, allow_from_autoenv=False)] = None,
    models: Annotated[Path | None, _option("Models", "A file of models with their settings.", metavar="FILE")] = None,
    max_loaded: Annotated[int, _option("Models", "The most models in memory at once.", min=1)] = 3,
    keep_alive: Annotated[str | None, _option("Models", _KEEP_ALIVE_HELP, metavar="TIME")] = None,
    truncate: Annotated[bool, _option("Models", _TRUNCATE_HELP, "--truncate")] = False,
    api_key: Annotated[list[str] | None, _option("Access", _API_KEY_HELP, allow_from_autoenv=False)] = None,
    cors: Annotated[list[str] | None, _option("Access", "Let pages on this origin call.", metavar="ORIGIN")] = None,
    allow_host: Annotated[list[str] | None, _option("Access", "A public name of the server.", metavar="NAME")] = None,
    upstream: Annotated[str | None, _option("Gateway", "Its key is TRIMTAB_UPSTREAM_KEY.", metavar="URL")] = None,
    upstream_dialect: Annotated[str | None, _option("Gateway", _UPSTREAM_HELP)] = None,
    upstream_timeout: Annotated[float, _option("Gateway", "Seconds that the upstream may be silent.", min=0.1)] = 600,
    no_fresh_seeds: Annotated[bool, _option("Gateway", _NO_SEEDS_HELP, "--no-fresh-seeds")] = False,
    loading: dict[str, Any],
    limits: Limits,
    knobs: Knobs,
) -> None:
    """Serve one model or several, or another server's, through every API on one port.

    Knob flags set defaults, which a request can override. Each flag is also a variable: --port is TRIMTAB_PORT,
    and the model is TRIMTAB_MODEL.
    """
    log_to_stderr("%(asctime)s %(levelname)s %(message)s", logging.DEBUG if verbose else logging.INFO)
    _check_variables(command)
    if (upstream is None) != (upstream_dialect is None):
        raise RequestError("a gateway needs both --upstream and --upstream-dialect")
    with ExitStack() as stack:
        with _long_lived():
            from trimtab.server.access import Access
            from trimtab.server.opening import gateway_models, local_models
            from trimtab.server.run import Server, listen
            from trimtab.server.service import Service

            access = Access(api_key or _keys_in_variable(), cors or (), allow_host or ())
            knobs = over_preset(knobs, preset, strict=strict)
            arguments = [*filter(None, [model_flag]), *(model or ())]  # Other servers take the model after --model.
            specs = _specs(arguments, models, alias, strict=strict, local=upstream is None)
            specs = [
                spec.over(loading, knobs, strict=strict, several=len(specs) > 1, truncate=truncate) for spec in specs
            ]
            if upstream is None or upstream_dialect is None:
                idle_seconds = None if keep_alive is None else seconds_in(keep_alive, "--keep-alive")
                opening = local_models(specs, max_loaded, idle_seconds, limits)
            else:
                for spec in specs:
                    others = {**spec.options, "infill_template": None, "chat_format": None}
                    refuse_model_flags(others, "a gateway has none")
                options = {"timeout": upstream_timeout, "fresh_seeds": not no_fresh_seeds}
                opening = gateway_models(specs, upstream, upstream_dialect, limits, **options)

            listener = stack.enter_context(listen(host, port))
            recorder = None
            if record:
                from trimtab.server.recording import Recorder  # It needs Unix's file locks.

                loadings = {} if upstream else {spec.name: spec.to_data() for spec in specs}
                recorder = stack.enter_context(closing(Recorder(record, loadings)))
            service = Service(stack.enter_context(opening), limits, access, log_prompts, recorder, store)
        Server(service, listener, drain_seconds).run_until_told()


def _specs(arguments: list[str], file: Path | None, alias: str | None, *, strict: bool, local: bool) -> list[ModelSpec]:
    from trimtab.server.models_file import SUFFIXES, read_models_file
    from trimtab.server.specs import ModelSpec, specs_of_arguments

    if file and arguments:
        raise RequestError("--models names the models, so give no MODEL beside it")
    arguments = arguments or _models_in_variable()
    if not file and len(arguments) == 1 and arguments[0].lower().endswith(SUFFIXES):
        file = Path(arguments[0])
    specs = read_models_file(file, strict=strict) if file else specs_of_arguments(arguments, local=local)
    default = DEFAULT_MODEL if local else ""  # A gateway asks its upstream.
    specs = specs or [ModelSpec(default, default)]
    if alias and len(specs) > 1:
        raise RequestError("--alias is for one model; name each of several with NAME=MODEL")
    return [replace(specs[0], name=alias)] if alias else specs


def _models_in_variable() -> list[str]:
    """Spaces divide models only if each is NAME=MODEL, since one path may hold spaces."""
    value = os.environ.get("TRIMTAB_MODEL", "")
    words = value.split()
    return words if all("=" in word for word in words) else [value]


def _keys_in_variable() -> list[str]:
    """One to a line. Split at spaces, each word of a passphrase would be a key."""
    value = os.environ.get("TRIMTAB_API_KEY")
    if value == "":
        raise RequestError("TRIMTAB_API_KEY is empty; give it a key, or unset it")
    return value.splitlines() if value else []


@contextmanager
def _long_lived() -> Iterator[None]:
    """What is made inside lasts as long as the server, so the collector need not look at it, then or later."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def _check_variables(command: Context) -> None:
    """Typer would ignore a misspelt variable."""
    known = {f"TRIMTAB_{parameter.name}".upper() for parameter in command.command.params} | {"TRIMTAB_UPSTREAM_KEY"}
    for name in os.environ.keys() - known:
        if name.startswith("TRIMTAB_") and (likely := nearest(name, known)):
            logging.getLogger(__name__).warning("%s is not a setting; did you mean %s?", name, likely)
