"""Whose settings some data are, going by the keys that only one program uses."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from trimtab.apis import API_NAMES, api_named
from trimtab.apis.settings.textgen import CUTOFFS, DEFAULT_STEPS
from trimtab.knobs import Knobs
from trimtab.knobs.effect import swapped
from trimtab.knobs.steps import SWITCHES

OWN = "trimtab"  # The format's name, and the key that holds its version.


def _keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PROMPTS = _keys("messages prompt input inputs text input_ids input_prefix input_suffix")
_BESIDE_PROMPTS = _keys("model options parameters sampling_params")
_SILLYTAVERN = _keys("rep_pen rep_pen_range freq_pen presence_pen genamt openai_max_tokens")
_CONFIG = _keys("transformers_version _from_model_config bos_token_id eos_token_id pad_token_id")
_TEXTGEN = _keys(
    "tfs dynamic_temperature dynatemp_low dynatemp_high repetition_penalty_range sampler_priority temperature_last "
    "mirostat_mode"
)
_TEXTGEN_OR_CONFIG = _keys("do_sample encoder_repetition_penalty penalty_alpha guidance_scale")
# Knobs that text-generation-webui's presets hold under the same names.
_COMMON = _keys(
    "temperature dynatemp_exponent smoothing_factor smoothing_curve top_p top_k min_p top_n_sigma typical_p top_a "
    "xtc_threshold xtc_probability epsilon_cutoff eta_cutoff adaptive_target adaptive_decay dry_multiplier dry_base "
    "dry_allowed_length dry_sequence_breakers repetition_penalty frequency_penalty presence_penalty "
    "no_repeat_ngram_size mirostat_tau mirostat_eta"
)
_LEAST_CUTOFF = 0.01  # The finest step of that program's slider, and past any cutoff in use here.
_SAY_WHICH = f"add the line `{OWN}: 1` if it is Trimtab's own, or else name it as textgen:FILE"


def has_prompt(data: Mapping[str, Any]) -> bool:
    return not _PROMPTS.isdisjoint(data)


def is_request(data: Mapping[str, Any]) -> bool:
    return has_prompt(data) or not _BESIDE_PROMPTS.isdisjoint(data)


def format_of(data: Mapping[str, Any], name: str, *, in_yaml: bool) -> str:
    """Raises ValueError where two programs would read one number on different scales."""
    keys = data.keys()
    if OWN in keys:
        return OWN
    if is_request(data):
        return next((api for api in API_NAMES if api_named(api).recognises(data)), "openai")
    if keys & _SILLYTAVERN or isinstance(data.get("preset"), dict):
        return "sillytavern"
    if keys & _CONFIG or PurePath(name).name.lower().startswith("generation_config"):
        return "generation_config"
    if keys & _TEXTGEN:
        return "textgen"
    if keys & _TEXTGEN_OR_CONFIG:
        return "textgen" if in_yaml and keys <= _COMMON | _TEXTGEN_OR_CONFIG else "generation_config"
    if not in_yaml or not keys <= _COMMON:
        return OWN
    cutoffs = {key: data[key] for key in CUTOFFS if type(data.get(key)) in (int, float)}
    if isinstance(data.get("dry_sequence_breakers"), str) or any(value > 1 for value in cutoffs.values()):
        return "textgen"
    if key := next((key for key, value in cutoffs.items() if value >= _LEAST_CUTOFF), None):
        raise ValueError(f"{key}={data[key]}: text-generation-webui counts this in units of 1e-4; {_SAY_WHICH}")
    return OWN


def doubts(data: Mapping[str, Any], knobs: Knobs) -> list[str]:
    """For YAML read as Trimtab's own, a warning if text-generation-webui could have written it and meant otherwise."""
    if not data.keys() <= _COMMON or any(data.get(key) for key in CUTOFFS):
        return []
    steps = knobs.steps
    windowed = [
        knob for step in ("repetition", "frequency", "dry") for knob in SWITCHES[step] if not knobs.is_off(knob)
    ]
    causes = [f"{knob} would see the last 1024 tokens" for knob in windowed[:1]]
    causes += [f"{late} would run before {early}" for early, late in swapped(knobs, steps, DEFAULT_STEPS)[:1]]
    return [f"as a preset of text-generation-webui, {' and '.join(causes)}; {_SAY_WHICH}"] if causes else []
