"""Presets of text-generation-webui. SillyTavern's grew from these, and share what is public here."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab.apis import foreign
from trimtab.apis.dialect import Dialect
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.rows import Field, Several, alias
from trimtab.apis.transformers import CONFIG
from trimtab.apis.values import DO_SAMPLE, flag, meaning
from trimtab.errors import brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.frozen import thaw
from trimtab.knobs.steps import DEFAULT_ORDER, SWITCHES

# Its samplers in their default order, each with the step that does its work. A ban is a mask, which runs first.
PRIORITIES = {
    "repetition_penalty": "repetition",
    "presence_penalty": "frequency",
    "frequency_penalty": "frequency",
    "dry": "dry",
    "top_n_sigma": "top_n_sigma",
    "temperature": "temperature",
    "dynamic_temperature": "temperature",
    "quadratic_sampling": "smoothing",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical_p": "typical",
    "epsilon_cutoff": "epsilon",
    "eta_cutoff": "eta",
    "tfs": "tail_free",
    "top_a": "top_a",
    "min_p": "min_p",
    "adaptive_p": "adaptive_p",
    "mirostat": "mirostat",
    "xtc": "xtc",
    "encoder_repetition_penalty": "",
    "no_repeat_ngram": "",
}
CUTOFFS = ("epsilon_cutoff", "eta_cutoff")
CUTOFF_UNIT = 10_000  # A cutoff of 3 means 3e-4.
_SLIVER = 1e-9  # A share of the probability that the best token alone always reaches.
_LAST = ("temperature", "smoothing")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def with_integers(data: Mapping[str, Any]) -> dict[str, Any]:
    """A slider's 40.0 is the integer 40."""
    return {key: int(value) if type(value) is float and value.is_integer() else value for key, value in data.items()}


def _cutoff(value: Any) -> float:
    if not _is_number(value) or not 0 <= value <= CUTOFF_UNIT:
        raise ValueError(f"must be a number in [0, {CUTOFF_UNIT}], in units of 1e-4")
    return float(value / CUTOFF_UNIT)


def mass(name: str, knob: str) -> Field:
    """There a mass of 0 keeps one token."""
    return alias(name, knob, lambda value: _SLIVER if _is_number(value) and value == 0 else value)


def checked(name: str, check: Callable[[Any], object]) -> Field:
    """A field that `Dialect.adjust` applies, once it has passed."""

    def read(value: Any) -> Several:
        check(value)
        return Several()

    return alias(name, read=read)


def _breakers(value: Any) -> Any:
    """Strings in JSON's quotes, with or without the brackets, all inside one string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
    except (ValueError, RecursionError):
        raise ValueError("must be strings in double quotes, separated by commas") from None


def listed_steps(names: Any, table: Mapping[Any, str]) -> list[str]:
    """The steps of a list of samplers. `table` gives each sampler's steps, separated by spaces."""
    if isinstance(names, str):
        names = names.replace(",", " ").split()
    if not isinstance(names, list):
        raise ValueError("must be a list of samplers")
    for name in names:
        if type(name) not in (str, int) or name not in table:
            raise ValueError(f"{brief(name)} is not one of {', '.join(map(str, table))}")
    return list(dict.fromkeys(step for name in names for step in table[name].split()))


DEFAULT_STEPS = listed_steps(list(PRIORITIES), PRIORITIES)


def full_order(listed: Sequence[str], first: Iterable[str], temperature_last: bool) -> list[str]:
    """`first` are the steps that run before the list if it leaves them out. Any others run after it."""
    order = [*(step for step in first if step not in listed), *listed]
    return [*(step for step in order if step not in _LAST), *_LAST] if temperature_last else order


def priority_order(fields: Mapping[str, Any]) -> list[str]:
    listed = listed_steps(fields.get("sampler_priority", []), PRIORITIES) or DEFAULT_STEPS
    # A list that is older than adaptive-p must not lead with it.
    first = [step for step in DEFAULT_ORDER if step != "adaptive_p"]
    return full_order(listed, first, fields.get("temperature_last", False))


def adjust_temperature(
    parsed: ParsedKnobs, fields: Mapping[str, Any], switch: str, low: float, high: float
) -> ParsedKnobs:
    if fields.get("do_sample") is False:
        values = {"temperature": 0.0}
        why = "do_sample is false"
    elif fields.get(switch):
        values = {"temperature": low / 2 + high / 2, "dynatemp_range": high / 2 - low / 2}
        why = f"{switch} is on"
    else:
        return parsed
    if low > high and "dynatemp_range" in values:
        raise ValueError(f"{switch}: the lowest temperature, {low}, is above the highest, {high}")
    if parsed.knobs.temperature == 1:  # Saved presets hold every key, and one that is off needs no warning.
        parsed = replace(parsed, knobs=parsed.knobs.replace(temperature=None))
    return parsed.overriding(values, why)


def _adjust(parsed: ParsedKnobs, fields: Mapping[str, Any]) -> ParsedKnobs:
    if "sampler_priority" in fields or fields.get("temperature_last"):
        parsed = parsed.overriding({"order": priority_order(fields)}, "the preset's own keys set the order")
    low = fields.get("dynatemp_low", 1)
    high = fields.get("dynatemp_high", 1)
    return adjust_temperature(parsed, fields, "dynamic_temperature", low, high)


ENCODER_PENALTY = CONFIG.unsupported["encoder_repetition_penalty"]
SHARED_ROWS = (
    alias("top_k", read=meaning(-1, 0)),
    mass("top_p", "top_p"),
    mass("typical_p", "typical_p"),
    mass("tfs", "tail_free_z"),
    *(alias(name, read=_cutoff) for name in CUTOFFS),
    alias("adaptive_target", read=lambda value: -1 if _is_number(value) and value <= 0 else value),
    alias("mirostat_mode", "mirostat"),
    alias("dry_sequence_breakers", read=_breakers),
    alias("min_length", "min_output_tokens"),
    alias("seed", read=meaning(-1, None)),
    DO_SAMPLE,
    checked("temperature_last", flag),
    checked("sampler_priority", lambda names: listed_steps(names, PRIORITIES)),
)
SHARED_UNSUPPORTED = {
    **{name: CONFIG.unsupported[name] for name in ("num_beams", "penalty_alpha")},
    **foreign.refused("guidance_scale", "ban_eos_token", "add_bos_token"),
}
SHARED_HARMLESS = ("length_penalty", "early_stopping", "negative_prompt")  # They tune what is refused above.
# A preset is whole: a sampler that it leaves out is off, whatever the model's own file says.
ALL_OFF = Knobs(
    **{knob: thaw(KNOBS[knob].default) for step, knobs in SWITCHES.items() for knob in knobs if step != "bias"},
    no_repeat_ngram_size=0,
    count_prompt=True,
    order=priority_order({}),
)


def _window(value: Any) -> Several:
    window = KNOBS["penalty_window"].check(value)
    return Several(penalty_window=window, dry_penalty_last_n=window)


TEXTGEN = Dialect(
    "textgen",
    rows=(
        *SHARED_ROWS,
        alias("repetition_penalty_range", "penalty_window", _window),
        checked("dynamic_temperature", flag),
        checked("dynatemp_low", KNOBS["temperature"].check),
        checked("dynatemp_high", KNOBS["temperature"].check),
    ),
    defaults=ALL_OFF.replace(**_window(1024)),
    harmless=SHARED_HARMLESS,
    unsupported={**SHARED_UNSUPPORTED, "encoder_repetition_penalty": ENCODER_PENALTY},
    adjust=_adjust,
)
