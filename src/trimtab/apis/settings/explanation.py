"""What some settings mean, as data that is ready for JSON."""

from __future__ import annotations

from functools import reduce
from typing import Any

from trimtab.apis.settings.advice import advise
from trimtab.apis.settings.reading import BUILT_IN, Settings
from trimtab.knobs import CONSTRAINTS, KNOBS, Knobs
from trimtab.knobs.effect import TUNES
from trimtab.knobs.frozen import thaw
from trimtab.knobs.steps import SWITCHES

_MASKS = (
    "allowed_tokens",
    *CONSTRAINTS,
    "banned_tokens",
    "min_output_tokens",
    "no_repeat_ngram_size",
    "banned_phrases",
)


def explain(
    settings: Settings | None = None, *, flags: Knobs | None = None, preset: Settings | None = None
) -> dict[str, Any]:
    """The effective knobs with their sources, the steps in order, and advice. docs/settings.md lists the keys.

    A request wins over `flags`, as it does on a server, and `flags` win over a settings file.
    """
    main = "request" if settings and settings.body is not None else "file"
    given = {source: each for source, each in ((main, settings), ("preset", preset)) if each}
    read = list(given.values())
    chosen = [(source, each.knobs) for source, each in given.items()]
    chosen.insert(1 if main == "request" else 0, ("flags", flags or Knobs()))
    # A preset's own defaults are part of it, and so lie above those of the request's API.
    layers = chosen + [(f"{each.format} default", each.defaults) for each in reversed(read)]
    knobs = reduce(Knobs.over, (layer for _, layer in layers))

    entries, overridden = _sourced(knobs, layers, len(chosen))
    editable = ["flags", *(source for source, each in given.items() if each.format != BUILT_IN)]
    spelling = {key: entry["spelt"] for key, entry in entries.items() if entry["source"] in editable}
    return {
        "read": [{"name": each.name, "format": each.format, "title": each.title} for each in read],
        "knobs": entries,
        "overridden": overridden,
        "steps": _steps(knobs),
        "stages": {stage: _steps(knobs.for_stage(stage)) for stage in knobs.stages},
        "warnings": [
            *(f"{each.name}: {warning}" for each in read for warning in each.warnings),
            *(flags.warnings if flags else ()),
        ],
        "advice": advise(knobs, spelling),
    }


def _sourced(
    knobs: Knobs, layers: list[tuple[str, Knobs]], chosen: int
) -> tuple[dict[str, dict[str, Any]], list[dict[str, Any]]]:
    """An entry for each knob, and the values that lost in the first `chosen` layers."""
    effective = knobs.to_dict()
    entries = {
        name: {"value": thaw(knob.default), "source": None, "spelt": name, "off": True} for name, knob in KNOBS.items()
    }
    for stage in knobs.stages:  # A stage's knob is never merely off: it also undoes the shared one.
        entries |= {key: {"source": None, "off": False} for key in knobs.stage_keys(stage).values()}
    overridden = []
    for rank, (source, layer) in enumerate(layers):
        for key, value in layer.to_dict().items():
            among_bans = key.endswith("banned_tokens") and value and set(value) <= set(effective.get(key, ()))
            if not (among_bans or (key in effective and effective[key] == value)):
                overridden += [{"knob": key, "value": value, "source": source}] if rank < chosen else []
            elif entries[key]["source"] is None:
                off = key in KNOBS and knobs.is_off(key)
                entries[key] = {"value": effective[key], "source": source, "spelt": layer.spelling(key), "off": off}
    return entries, overridden


def _steps(knobs: Knobs) -> list[dict[str, Any]]:
    steps = [("mask", [knob]) for knob in _MASKS if not knobs.is_off(knob)]
    for name in knobs.steps:
        part = "dynatemp" if name == "temperature" and knobs.dynatemp_range else name
        used = (*SWITCHES.get(name, ()), *(knob for knob, parts in TUNES.items() if part in parts))
        steps.append((name, [knob for knob in used if not knobs.is_off(knob)]))
    steps.append(("greedy", []) if knobs.temperature == 0 else ("draw", [] if knobs.seed is None else ["seed"]))
    return [{"name": name, "knobs": {knob: thaw(getattr(knobs, knob)) for knob in used}} for name, used in steps]
