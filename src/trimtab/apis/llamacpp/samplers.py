"""llama.cpp's chain of samplers: its names for the steps, and which of them it runs."""

from __future__ import annotations

import re
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.reading import ParsedKnobs
from trimtab.errors import brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.steps import INFILL, SWITCHES

# Each of its samplers: the letter that stands for it, and its steps.
SAMPLERS = {
    "penalties": ("e", ("repetition", "frequency")),
    "dry": ("d", ("dry",)),
    "top_n_sigma": ("s", ("top_n_sigma",)),
    "top_k": ("k", ("top_k",)),
    "typ_p": ("y", ("typical",)),
    "top_p": ("p", ("top_p",)),
    "min_p": ("m", ("min_p",)),
    "xtc": ("x", ("xtc",)),
    "infill": ("i", (INFILL,)),
    "temperature": ("t", ("temperature",)),
    "adaptive_p": ("a", ("adaptive_p",)),
}
STEPS = tuple(step for _, steps in SAMPLERS.values() for step in steps)
_BY_LETTER = dict(SAMPLERS.values())
_SYNONYMS = {"nucleus": "top_p", "temp": "temperature", "typ": "typ_p", "typicalp": "typ_p", "typical": "typ_p"}
_BY_NAME = {name.replace("_", ""): SAMPLERS[_SYNONYMS.get(name, name)][1] for name in (*SAMPLERS, *_SYNONYMS)}
_BY_NAME["tfsz"] = _BY_LETTER["f"] = ("tail_free",)  # It has dropped this one, which older clients still list.
_SAMPLER_OF = {step: name for name, (_, steps) in SAMPLERS.items() for step in steps}


def read_samplers(samplers: Any) -> list[str]:
    """The order of steps that a `samplers` field asks for."""
    if isinstance(samplers, str):
        names = list(samplers)
        table = _BY_LETTER
    elif isinstance(samplers, list) and all(isinstance(name, str) for name in samplers):
        names = [re.sub("[-_]", "", name.lower()) for name in samplers]
        table = _BY_NAME
    else:
        raise ValueError("must be a list of names, or a string of their letters")
    for given, name in zip(samplers, names, strict=True):
        if name not in table:
            raise ValueError(f"{brief(given)} is not one of {', '.join(SAMPLERS)}, or their letters")
    steps = dict.fromkeys(step for name in names for step in table[name])
    return ["bias", *sorted(steps, key=lambda step: step == "adaptive_p")]  # It draws, so it is last wherever listed.


def samplers_for(knobs: Knobs) -> list[str]:
    """Temperature is always listed, since a chain without it would sample when it should be greedy."""
    names = dict.fromkeys(_SAMPLER_OF[step] for step in (*knobs.steps, "temperature") if step in _SAMPLER_OF)
    return sorted(names, key=lambda name: name == "adaptive_p")


def steps_run(knobs: Knobs) -> list[str]:
    return ["bias", *(step for name in samplers_for(knobs) for step in SAMPLERS[name][1]), "mirostat"]


def follow_chain(parsed: ParsedKnobs, fields: Json) -> ParsedKnobs:
    """Turn off the steps that llama.cpp would leave out of its chain."""
    if parsed.evaluate_only:
        return parsed
    if parsed.knobs.mirostat:
        why = "mirostat replaces the other steps"
        parsed = parsed.overriding({"dynatemp_range": 0}, why)
        return _without(parsed, [step for step in STEPS if step != "temperature"], why)
    if "samplers" in fields:
        parsed = _without(parsed, [step for step in STEPS if step not in parsed.knobs.order], "samplers omits it")
    for window, steps in (("repeat_last_n", ["repetition", "frequency"]), ("dry_penalty_last_n", ["dry"])):
        if fields.get(window) == 0:
            parsed = _without(parsed, steps, f"{window} is 0")
    return parsed


def _without(parsed: ParsedKnobs, steps: list[str], why: str) -> ParsedKnobs:
    return parsed.overriding({knob: KNOBS[knob].default for step in steps for knob in SWITCHES.get(step, ())}, why)
