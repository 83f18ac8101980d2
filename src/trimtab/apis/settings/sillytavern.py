"""SillyTavern's presets: for text completion, for KoboldAI, and for chat completion."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trimtab.apis import foreign
from trimtab.apis.dialect import Dialect
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.rows import Field, Several, alias
from trimtab.apis.settings import textgen
from trimtab.apis.settings.textgen import checked, full_order, listed_steps
from trimtab.apis.values import flag, meaning, unless_empty
from trimtab.errors import brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.effect import swapped
from trimtab.knobs.steps import DEFAULT_ORDER, PENALTY_STEPS

_NAMES = {step: step for step in DEFAULT_ORDER} | textgen.PRIORITIES | {"penalties": "repetition frequency"}
_KOBOLD = ("top_k", "top_a", "top_p min_p", "tail_free", "typical", "temperature top_n_sigma", "repetition frequency")
# A preset holds an order for each back end, and does not say which is in use.
_ORDERS: dict[str, tuple[str, Mapping[Any, str]]] = {
    "sampler_priority": ("text-generation-webui", textgen.PRIORITIES),
    "samplers": ("llama.cpp", _NAMES | {"typ_p": "typical", "tfs_z": "tail_free"}),
    "samplers_priorities": (
        "Aphrodite",
        _NAMES | {"top_nsigma": "top_n_sigma", "top_p_top_k": "top_k top_p", "quadratic": "smoothing"},
    ),
    "sampler_order": ("KoboldCpp", dict(enumerate(_KOBOLD))),
}
# Sliders that presets leave anywhere, even out of range, while their switch is off.
_TUNING = {"dry_base": "dry_multiplier", "dry_allowed_length": "dry_multiplier", "smoothing_curve": "smoothing_factor"}
_CHAT_KEYS = """
    temperature frequency_penalty presence_penalty top_p top_k top_a min_p repetition_penalty seed n openai_max_tokens
""".split()  # noqa: SIM905
_NEEDS_IDS = "needs SillyTavern's tokenizer; write token ids, as [12, 345]"


def _ids(text: str) -> list[int] | None:
    return json.loads(text) if re.fullmatch(r"\[\s*\d{1,18}(\s*,\s*\d{1,18})*\s*\]", text, re.ASCII) else None


def _bans(text: Any) -> Several:
    """Each line is [token ids] or a "quoted phrase"."""
    if not isinstance(text, str):
        raise ValueError("must be a string, with a ban on each line")
    tokens = []
    phrases = []
    for line in filter(None, map(str.strip, text.split("\n"))):
        if len(line) > 1 and line[0] == line[-1] == '"':
            phrases.append(line[1:-1])
        elif ids := _ids(line):
            tokens += ids
        else:
            raise ValueError(f"the line {brief(line)} {_NEEDS_IDS}, or a phrase in double quotes")
    return Several(banned_tokens=tokens or None, banned_phrases=phrases or None)


def _biases(entries: Any) -> dict[int, Any] | None:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("must be a list of objects, each with a text and a value")
    biases: dict[int, Any] = {}
    for entry in entries:
        if (text := str(entry.get("text") or "").strip()) and entry.get("value") != 0:
            if not (ids := _ids(text)):
                raise ValueError(f"the text {brief(text)} {_NEEDS_IDS}")
            biases |= dict.fromkeys(ids, entry.get("value"))
    return biases or None


def _schema(allow_empty: Any, schema: Any) -> Any:
    return None if schema == {} and allow_empty is not True else schema


def _order(key: str, fields: Mapping[str, Any]) -> list[str]:
    if key == "sampler_priority":
        return textgen.priority_order(fields)
    last = key == "samplers_priorities" and fields.get("temperature_last", False)
    return full_order(listed_steps(fields[key], _ORDERS[key][1]), PENALTY_STEPS, last)


def _adjust(parsed: ParsedKnobs, fields: Mapping[str, Any]) -> ParsedKnobs:
    low = fields.get("min_temp", 0)
    high = fields.get("max_temp", 2)
    parsed = textgen.adjust_temperature(parsed, fields, "dynatemp", low, high)
    if "order" in fields:  # The user's own answer to which back end it was.
        return parsed
    present = [key for key in _ORDERS if key in fields]
    # A preset for KoboldAI has no do_sample. One for text completion takes the default back end's order.
    used = present[0] if present and "do_sample" not in fields else "sampler_priority"
    try:
        parsed = parsed.overriding({"order": _order(used, fields)}, f"{used} sets the order")
    except ValueError as error:
        raise ValueError(f"{used}: {error}") from None
    knobs = parsed.knobs
    warnings = list(parsed.warnings)
    for key in (key for key in present if key != used):
        with suppress(ValueError):  # A list that is not in use may hold anything.
            if swapped(knobs, knobs.steps, order := _order(key, fields)):
                there = json.dumps([step for step in order if step in knobs.steps])
                warnings.append(
                    f"the steps run in {_ORDERS[used][0]}'s order ({used}); "
                    f'if the preset was tuned on {_ORDERS[key][0]} ({key}), add "order": {there} to it'
                )
    return replace(parsed, warnings=tuple(warnings))


_TEXT = Dialect(
    "sillytavern",
    rows=(
        *textgen.SHARED_ROWS,
        *(foreign.FIELDS[name] for name in ("temp", "rep_pen", "freq_pen", "presence_pen", "grammar_string")),
        alias("rep_pen_range", "penalty_window", meaning(-1, 0)),
        alias("dry_penalty_last_n", read=meaning(-1, 0)),
        alias("nsigma", "top_n_sigma", meaning(-1, 0)),
        textgen.mass("typical", "typical_p"),
        alias("genamt", "max_output_tokens"),
        alias("openai_max_tokens", "max_output_tokens"),
        alias("ignore_eos_token", "ignore_eos"),
        alias("grammar", read=unless_empty),
        Field("json_schema_allow_empty", "json_schema", read=_schema, write=None, companions=("json_schema",)),
        alias("banned_tokens", read=_bans),
        alias("logit_bias", read=_biases),
        checked("dynatemp", flag),
        checked("min_temp", KNOBS["temperature"].check),
        checked("max_temp", KNOBS["temperature"].check),
    ),
    defaults=textgen.ALL_OFF,
    harmless=(
        *textgen.SHARED_HARMLESS,
        *("samplers", "samplers_priorities", "sampler_order"),
        *("name", "extensions", "max_length", "rep_pen_size", "include_reasoning"),
        *("speculative_ngram", "spaces_between_special_tokens"),
    ),
    unsupported={
        **textgen.SHARED_UNSUPPORTED,
        "encoder_rep_pen": textgen.ENCODER_PENALTY,
        **foreign.refused("rep_pen_slope", "rep_pen_decay", "skew"),
        "use_default_badwordsids": textgen.SHARED_UNSUPPORTED["ban_eos_token"],
    },
    adjust=_adjust,
)
_CHAT = replace(_TEXT, defaults=Knobs(), adjust=lambda parsed, fields: parsed)


def read_sillytavern(data: Mapping[str, Any]) -> ParsedKnobs:
    if isinstance(preset := data.get("preset"), dict):  # A master export: templates, with the preset among them.
        return _without(_TEXT.read(_tidied(preset)), [key for key in data if key != "preset"])
    if "openai_max_tokens" in data:
        return _without(_CHAT.read({key: data.get(key) for key in _CHAT_KEYS}), ["its prompts and connection"])
    return _TEXT.read(_tidied(data))


def _without(parsed: ParsedKnobs, parts: list[str]) -> ParsedKnobs:
    unread = [f"only its sampling settings are read, and not {', '.join(parts):.200}"] if parts else []
    return replace(parsed, warnings=(*parsed.warnings, *unread))


def _tidied(data: Mapping[str, Any]) -> dict[str, Any]:
    """Without the values that could not be honoured, but that tune something that is off."""
    data = textgen.with_integers(data)
    idle = {"rep_pen_slope", "rep_pen_decay"} if data.get("rep_pen", 1) == 1 else set()
    for knob in (knob for knob, switch in _TUNING.items() if not data.get(switch)):
        try:
            KNOBS[knob].check(data.get(knob))
        except ValueError:
            idle.add(knob)
    return {key: value for key, value in data.items() if key not in idle}
