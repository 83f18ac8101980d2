"""`trimtab serve`."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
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
from trimtab.errors import RequestError
from trimtab.knobs import Knobs
from trimtab.knobs.names import nearest
from trimtab.server.limits import Limits

if TYPE_CHECKING:
    from trimtab.server.backend import Backend

_UPSTREAM_HELP = f"Its API: {', '.join(UPSTREAM_NAMES)}."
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
        str | None,
        Argument(
            envvar="TRIMTAB_MODEL", help=f"{MODEL_HELP} For a gateway, its name upstream.", show_default=DEFAULT_MODEL
        ),
    ] = None,
    *,
    host: Annotated[str, _option("Server", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("Server", "0 takes any free port.", min=0, max=65535)] = 8080,
    preset: Annotated[str | None, _option("Server", PRESET_HELP, metavar="NAME|FILE")] = None,
    strict: Annotated[bool, _option("Server", "Make every warning an error.", "--strict")] = False,
    drain_seconds: Annotated[int, _option("Server", "How long requests may go on after SIGTERM.", min=0)] = 25,
    log_prompts: Annotated[bool, _option("Server", "Log each request's body.", "--log-prompts")] = False,
    verbose: Annotated[bool, _option("Server", "Log probes and the engine's own messages.", "--verbose")] = False,
    api_key: Annotated[str | None, _option("Access", "Require this key. TRIMTAB_API_KEY hides it from ps.")] = None,
    cors: Annotated[list[str] | None, _option("Access", "Let pages on this origin call.", metavar="ORIGIN")] = None,
    allow_host: Annotated[list[str] | None, _option("Access", "A public name of the server.", metavar="NAME")] = None,
    upstream: Annotated[str | None, _option("Gateway", "Its key is TRIMTAB_UPSTREAM_KEY.", metavar="URL")] = None,
    upstream_dialect: Annotated[str | None, _option("Gateway", _UPSTREAM_HELP)] = None,
    upstream_timeout: Annotated[float, _option("Gateway", "Seconds that the upstream may be silent.", min=0.1)] = 600,
    loading: dict[str, Any],
    limits: Limits,
    knobs: Knobs,
) -> None:
    """Serve a model, or another server's, through every API on one port.

    Knob flags set defaults, which a request can override. Each flag is also a variable: --port is TRIMTAB_PORT.
    """
    from trimtab.server.access import Access

    log_to_stderr("%(asctime)s %(levelname)s %(message)s", logging.DEBUG if verbose else logging.INFO)
    _check_variables(command)
    access, defaults = Access(api_key, cors or (), allow_host or ()), over_preset(knobs, preset, strict=strict)
    if upstream is None and upstream_dialect is None:
        opening = _local(model or DEFAULT_MODEL, limits, loading | {"preset": defaults, "strict": strict})
    elif upstream is None or upstream_dialect is None:
        raise RequestError("a gateway needs both --upstream and --upstream-dialect")
    else:
        options = {"model": model, "preset": defaults, "strict": strict, "timeout": upstream_timeout}
        opening = _gateway(upstream, upstream_dialect, loading, options | {"most_running": limits.queue})
    with ExitStack() as stack:
        with _long_lived():
            from trimtab.server.run import Server, listen
            from trimtab.server.service import Service

            listener, backend = stack.enter_context(listen(host, port)), stack.enter_context(opening)
        Server(Service(backend, limits, access, log_prompts), listener, drain_seconds).run_until_told()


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
    """Typer would ignore a misspelt variable, and take an empty key for no key."""
    known = {f"TRIMTAB_{parameter.name}".upper() for parameter in command.command.params} | {"TRIMTAB_UPSTREAM_KEY"}
    for name in os.environ.keys() - known:
        if name.startswith("TRIMTAB_") and (likely := nearest(name, known)):
            logging.getLogger(__name__).warning("%s is not a setting; did you mean %s?", name, likely)
    if os.environ.get("TRIMTAB_API_KEY") == "":
        raise RequestError("TRIMTAB_API_KEY is empty; give it a key, or unset it")


@contextmanager
def _local(source: str, limits: Limits, options: dict[str, Any]) -> Iterator[Backend]:
    from trimtab.loading import load

    with load(source, **options) as model:
        from trimtab.server.local import LocalBackend

        yield LocalBackend(model, limits)


@contextmanager
def _gateway(url: str, dialect: str, loading: dict[str, Any], options: dict[str, Any]) -> Iterator[Backend]:
    from trimtab.backends.gateway import Gateway
    from trimtab.text.infill.registry import resolve_template

    template = loading.pop("infill_template")
    refuse_model_flags(loading, "a gateway has none")
    yield Gateway(url, dialect, infill_template=None if template is None else resolve_template(template), **options)
