"""`trimtab explain`."""

from __future__ import annotations

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from trimtab.apis import API_NAMES
from trimtab.cli.flags import with_knob_flags
from trimtab.cli.loading import PRESET_HELP
from trimtab.cli.tables import columns
from trimtab.errors import RequestError
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.apis.settings import Settings

Source = Annotated[
    str | None,
    Argument(
        help="A request body or a settings file, a preset's name, or JSON itself. If absent or -: standard input.",
        metavar="FILE",
        show_default=False,
    ),
]
Format = Annotated[
    str | None,
    Option(
        "--from",
        help=f"What FILE is. An API: {', '.join(API_NAMES)}. "
        "A settings file: trimtab, generation_config, modelfile, sillytavern or textgen. By default its keys decide.",
        metavar="FORMAT",
    ),
]
_WIDTH = 100
_WIDEST_VALUE = 40


def read_source(source: str | None, form: str | None) -> Settings | None:
    """None if there is no argument and nothing is piped in."""
    from trimtab.apis.settings import parse_settings, read_settings
    from trimtab.text.files import read_stream

    if source is not None and source.lstrip().startswith("{"):
        return parse_settings(source, "the argument", form)
    if source not in (None, "-"):
        return read_settings(source, form)
    piped = "" if source is None and sys.stdin.isatty() else read_stream(sys.stdin.buffer, "standard input")
    return parse_settings(piped, "standard input", form) if piped or source or form else None


@with_knob_flags
def explain(
    source: Source = None,
    *,
    form: Format = None,
    preset: Annotated[str | None, Option(help=PRESET_HELP, metavar="NAME|FILE")] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 2 on a warning or advice too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object, with every knob.")] = False,
    knobs: Knobs,
) -> None:
    """Show what settings mean: the knobs, where each came from, the steps in order, and what does nothing.

    It needs no model, and exits with 2 on a fault.

    A request wins over knob flags, as on a server. Knob flags win over a settings file. All of them win over --preset.

    Example: trimtab explain request.json --preset llamacpp
    """
    from trimtab.apis.settings import explanation, read_settings

    settings = read_source(source, form)
    if settings is None and preset is None and not knobs.to_dict():
        raise RequestError("there is nothing to explain; give a file, standard input, --preset or knob flags")
    report = explanation.explain(settings, flags=knobs, preset=None if preset is None else read_settings(preset))
    text = json.dumps(report, indent=2) if as_json else "\n".join(_lines(report))
    encoding = sys.stdout.encoding or "utf-8"  # A stop string or a file's name may hold what the terminal cannot.
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if strict and (notes := [*report["warnings"], *report["advice"]]):
        raise RequestError(f"{'; '.join(notes)} (an error, because of --strict)")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for read in report["read"]:
        yield f"{read['name']}: read as {read['title']}"
    given = {key: knob for key, knob in report["knobs"].items() if knob["source"]}
    rows = [
        (key, _shown(knob["value"]), knob["source"] + (f", as {knob['spelt']}" if knob["spelt"] != key else ""))
        for key, knob in given.items()
        if not knob["off"]
    ]
    yield from _section("Knobs", columns(rows) or ["All are at their defaults."])
    neutral: dict[str, list[str]] = {}
    for key in (key for key, knob in given.items() if knob["off"]):
        neutral.setdefault(given[key]["source"], []).append(key)
    yield from _section(
        "Set to off, or to the default", _wrapped(f"{by}: {', '.join(keys)}" for by, keys in neutral.items())
    )
    lost = [(each["knob"], _shown(each["value"]), each["source"]) for each in report["overridden"]]
    yield from _section("Overridden", columns(lost))
    for stage, steps in {"": report["steps"], **report["stages"]}.items():
        rows = [
            (f"{number}.", step["name"], ", ".join(f"{key}={_shown(value)}" for key, value in step["knobs"].items()))
            for number, step in enumerate(steps, 1)
        ]
        yield from _section(f"Steps of the stage {stage}" if stage else "Steps", columns(rows))
    yield from _section("Warnings", _wrapped(report["warnings"]))
    yield from _section("Advice", _wrapped(report["advice"]))


def _section(title: str, lines: list[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _wrapped(texts: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    return [line for text in texts for line in wrapper.wrap(text)]


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."
