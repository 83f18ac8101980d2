"""`trimtab translate`."""

from __future__ import annotations

import json
import sys
from typing import Annotated

from typer import Option

from trimtab.apis import API_NAMES
from trimtab.cli.explain import Format, Source, read_source
from trimtab.errors import RequestError

_TARGET_HELP = f"The API to write for: {', '.join(API_NAMES)}."


def translate(
    source: Source = None,
    *,
    form: Format = None,
    target: Annotated[str, Option("--to", help=_TARGET_HELP, metavar="API")],
    strict: Annotated[bool, Option("--strict", help="Exit with 2, and print no body, on a loss or a warning.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object: route, body, losses, warnings.")] = False,
) -> None:
    """Write the request that means the same on another API.

    The body goes to stdout, with the neutral values that the other API's defaults would override.

    What that API can only approximate, or cannot do, goes to stderr. It needs no model, and exits with 2 on a fault.

    Example: trimtab translate request.json --from openai --to llamacpp
    """
    from trimtab.apis.settings.reading import own_file
    from trimtab.apis.translate import translate as rewrite

    settings = read_source(source, form)
    if settings is None:
        raise RequestError("there is nothing to translate; give a file or standard input")
    if settings.body is None:
        result = rewrite(settings.effective, "trimtab", target)._replace(warnings=settings.warnings)
        result = result._replace(body=own_file(settings.effective)) if target == "trimtab" else result
    else:
        result = rewrite(settings.body, settings.format, target)
    notes = [*(f"{loss.kind}: {loss}" for loss in result.losses), *(f"warning: {text}" for text in result.warnings)]
    if strict and notes:
        raise RequestError(f"{'; '.join(notes)} (an error, because of --strict)")
    if as_json:
        losses = [{"knob": loss.knob, "kind": loss.kind, "why": loss.why} for loss in result.losses]
        whole = {"route": result.route, "body": result.body, "losses": losses, "warnings": result.warnings}
        print(json.dumps({"from": settings.format, **whole}, indent=2))
        return
    print(json.dumps(result.body, indent=2))
    guess = [] if form else [f"{settings.name}: read as {settings.title}"]
    for line in (*guess, *([f"route: {result.route}"] if result.route else []), *notes):
        print(line, file=sys.stderr)
