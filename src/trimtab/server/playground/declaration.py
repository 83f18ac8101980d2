"""What the page builds itself from: the knobs' declaration, the presets, and what the model can do."""

from __future__ import annotations

import json
import math
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.openai.knobs import CHAT, COMPLETIONS
from trimtab.apis.registry import DIALECTS
from trimtab.apis.route import ServedModel
from trimtab.knobs import KNOBS, Knob, Knobs, rules
from trimtab.knobs.declaration import PENALTIES, SAMPLING, TRUNCATION
from trimtab.knobs.frozen import thaw
from trimtab.knobs.presets import PRESETS
from trimtab.knobs.steps import CUSTOM_STEPS, INFILL

_COMMON = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_output_tokens", "seed")
_MODES = {
    "chat": ("Chat", "v1/chat/completions", CHAT),
    "completion": ("Completion", "v1/completions", COMPLETIONS),
    "infill": ("Infill", "v1/completions", COMPLETIONS),
}
# The page's editors. A rule that is not here gets one by its type, or else is typed as JSON.
_EDITORS: dict[str, tuple[rules.Rule[Any], ...]] = {
    "lines": (rules.TEXTS, rules.CHOICES),
    "ids": (rules.TOKEN_IDS, rules.SOME_TOKEN_IDS),
    "biases": (rules.BIASES,),
    "schema": (rules.SCHEMA,),
    "order": (rules.STEP_NAMES,),
}
_EDITORS_BY_TYPE = {"number": "number", "integer": "number", "boolean": "flag", "string": "text"}


def listing(served: ServedModel) -> Json:
    """The server's models, of which none is loaded for this."""
    return {"models": [{"name": model.name, "kind": model.kind} for model in served.all_models()]}


def declaration(served: ServedModel) -> Json:
    local = served.local is not None
    return {
        "model": served.name,
        "kind": served.kind,
        "sees": served.info.sees is not False,  # A gateway may not know.
        "traces": local,
        "stages": served.stages,
        "modes": {
            mode: {"title": title, "path": path, "defaults": _texts(served.defaults.over(dialect.defaults))}
            for mode, (title, path, dialect) in _MODES.items()
        },
        "first_mode": "completion" if local and not served.info.chat_template else "chat",
        "knobs": [_control(knob) for knob in KNOBS.values()],
        "common": _COMMON,
        "presets": {name: _texts(Knobs.preset(name)) for name in PRESETS},
        "preset_knobs": [knob.name for knob in KNOBS.values() if _belongs_to_presets(knob)],
        "optional_steps": [INFILL, *CUSTOM_STEPS],
        "dialects": {api.name: api.title for api in DIALECTS.values()},
    }


def _belongs_to_presets(knob: Knob[Any, Any]) -> bool:
    """Whether choosing a preset resets it. What takes long to type, such as a schema or a list, is never reset."""
    shapes_sampling = knob.group in (SAMPLING, TRUNCATION, PENALTIES) and knob.name != "seed"
    return shapes_sampling and _editor(knob) in ("number", "flag", "order")


def _texts(knobs: Knobs) -> dict[str, str]:
    """The page keeps each value as JSON text, since a JavaScript number cannot hold every seed."""
    return {key: _text(value) for key, value in knobs.to_dict().items()}


def _text(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text.removesuffix(".0") if isinstance(value, float) else text


def _editor(knob: Knob[Any, Any]) -> str:
    for editor, its_rules in _EDITORS.items():
        if knob.rule in its_rules:
            return editor
    schema = knob.rule.schema
    return "choice" if "enum" in schema else _EDITORS_BY_TYPE.get(schema.get("type", ""), "json")


def _control(knob: Knob[Any, Any]) -> Json:
    default = thaw(knob.default)
    return {
        "name": knob.name,
        "group": knob.group,
        "description": knob.description,
        "kind": _editor(knob),
        "default": None if default in (None, [], {}) else _text(default),
        "words": knob.rule.schema.get("enum"),
        "slider": _slider(knob),
    }


def _slider(knob: Knob[Any, Any]) -> Json | None:
    """A hundred stops or more, on round numbers, every one of which the rule allows."""
    if knob.slider is None:
        return None
    low, high = knob.slider
    schema = knob.rule.schema
    step = 1 if schema["type"] == "integer" else 10.0 ** math.floor(math.log10((high - low) / 100))
    if schema.get("exclusiveMinimum") == low:
        low += step
    return {"min": low, "max": high, "step": step}
