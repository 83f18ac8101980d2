"""llama.cpp's names, off values and defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trimtab.apis.dialect import Dialect, Field, Reading, Sets, Unsupported
from trimtab.apis.schemas import FLAG, OBJECT, TEXT, any_of, list_of
from trimtab.apis.values import ANY_OBJECT, NO_ADAPTERS, ONLY_TEXT, flag, meaning, signed_seed, unless_empty
from trimtab.errors import brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.steps import INFILL, SWITCHES

if TYPE_CHECKING:
    from trimtab.text.tokenizer import Tokenizer

RANDOM_SEED = 2**32 - 1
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


def whole(read: Callable[[Any], Any] = lambda value: value) -> Callable[[Any], Any]:
    """For an integer that may be written as 40.0."""
    return lambda value: read(int(value) if type(value) is float and value.is_integer() else value)


def _off_below_zero(value: Any) -> Any:
    return 0 if type(value) in (int, float) and value < 0 else value


def _seed(value: Any) -> Any:
    return None if type(value) is int and value in (-1, RANDOM_SEED) else signed_seed(value)


def _length(value: Any) -> Any:
    return None if type(value) is int and value in (-1, -2) else value  # Without limit, and until the context is full.


def _stops(stops: Any) -> Any:
    return unless_empty([stop for stop in stops if stop != ""] if isinstance(stops, list) else stops)


def _order(samplers: Any) -> list[str]:
    if isinstance(samplers, str):
        names, table = list(samplers), _BY_LETTER
    elif isinstance(samplers, list) and all(isinstance(name, str) for name in samplers):
        names, table = [re.sub("[-_]", "", name.lower()) for name in samplers], _BY_NAME
    else:
        raise ValueError("must be a list of names, or a string of their letters")
    for given, name in zip(samplers, names, strict=True):
        if name not in table:
            raise ValueError(f"{brief(given)} is not one of {', '.join(SAMPLERS)}, or their letters")
    steps = [step for name in names for step in table[name]]
    return ["bias", *sorted(steps, key=lambda step: step == "adaptive_p")]  # It draws, so it is last wherever listed.


def _biases(tokenizer: Tokenizer | None, given: Any) -> Sets:
    """Text biases each of its tokens, `false` bans, and entries for the same token add up."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("-?[0-9]{1,18}", str(key)) else key, bias] for key, bias in given.items()]
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise ValueError("must be an object, or a list of [token, bias] pairs")
    biases: dict[int, float] = {}
    banned: list[int] = []
    for token, bias in given:
        if type(token) not in (int, str) or not (bias is False or (type(bias) in (int, float) and abs(bias) < 1e300)):
            raise ValueError("must pair a token id or a text with a finite number, or with false")
        if isinstance(token, str) and tokenizer is None:
            raise ValueError("must name tokens by id, since there is no tokenizer here")
        for each in tokenizer.encode(token) if tokenizer and isinstance(token, str) else [token]:
            if bias is False:
                banned.append(each)
            else:
                biases[each] = biases.get(each, 0) + bias
    return Sets(logit_bias=biases or None, banned_tokens=banned or None)


def _ignore_eos(tokenizer: Tokenizer, ignore: Any) -> Sets:
    return Sets(ignore_eos=flag(ignore), banned_tokens=list(tokenizer.end_tokens) if ignore else None)


def _without(reading: Reading, steps: list[str], why: str) -> Reading:
    return reading.overriding({knob: KNOBS[knob].default for step in steps for knob in SWITCHES.get(step, ())}, why)


def settle(reading: Reading, fields: Mapping[str, Any]) -> Reading:
    """Turn off the steps that llama.cpp would leave out of its chain."""
    if reading.evaluate_only:
        return reading
    if reading.knobs.mirostat:
        why = "mirostat replaces the other steps"
        return _without(reading.overriding({"dynatemp_range": 0}, why), [s for s in STEPS if s != "temperature"], why)
    if "samplers" in fields:
        reading = _without(reading, [step for step in STEPS if step not in reading.knobs.order], "samplers omits it")
    for window, steps in (("repeat_last_n", ["repetition", "frequency"]), ("dry_penalty_last_n", ["dry"])):
        if fields.get(window) == 0:
            reading = _without(reading, steps, f"{window} is 0")
    return reading


LENGTH = Field("max_output_tokens", whole(_length))
_WINDOW = Field("penalty_window", whole(meaning(-1, 0)))
# What Ollama reads in the same way.
SHARED = {
    "top_k": Field("top_k", whole(_off_below_zero)),
    "seed": Field("seed", whole(_seed)),
    "repeat_last_n": _WINDOW,
    "mirostat": Field("mirostat", whole()),
    "stop": Field("stop", _stops),
}
_LAZY = "a grammar applies from the first token"
LLAMACPP = Dialect(
    "llamacpp",
    fields={
        **SHARED,
        **{name: Field(name, whole()) for name in ("n", "min_keep", "dry_allowed_length")},
        **{name: replace(LENGTH, knob=name) for name in ("max_completion_tokens", "max_tokens")},
        "n_predict": LENGTH,
        "n_cmpl": Field("n", whole()),
        "n_probs": Field("logprobs", whole(meaning(0, None))),
        "post_sampling_probs": Field("logprobs_mode", lambda after: "processed" if flag(after) else "raw", schema=FLAG),
        "penalty_last_n": _WINDOW,  # Tabby's spelling.
        "dry_penalty_last_n": replace(_WINDOW, knob="dry_penalty_last_n"),
        "top_n_sigma": Field("top_n_sigma", _off_below_zero),
        "reasoning_budget_tokens": Field("reasoning_budget_tokens", whole(meaning(-1, None))),
        "samplers": Field("order", _order, schema=any_of(TEXT, list_of(TEXT))),
        "logit_bias": Field("logit_bias", partial(_biases, None), schema=any_of(OBJECT, list_of({"type": "array"}))),
        "grammar": Field("grammar", unless_empty),
        "json_schema": Field("json_schema", lambda schema: ANY_OBJECT if schema == {} else schema),
    },
    defaults=Knobs.preset("llamacpp"),
    harmless=(
        *("id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "backend_sampling"),
        *("cache_prompt", "timings_per_token", "return_progress", "sse_ping_interval", "verbose", "api_key"),
    ),
    unsupported={
        "lora": NO_ADAPTERS,
        "image_data": ONLY_TEXT,
        "grammar_lazy": Unsupported(_LAZY, (False,)),
        "grammar_triggers": Unsupported(_LAZY, ([],)),
        "preserved_tokens": Unsupported("set skip_special_tokens to false", ([],)),
    },
    zero_evaluates=("n_predict", "max_completion_tokens", "max_tokens"),
    settle=settle,
)


def with_vocabulary(tokenizer: Tokenizer | None) -> Dialect:
    """Given a vocabulary, a bias may name a text, and `ignore_eos` bans the end tokens as it does there."""
    if tokenizer is None:
        return LLAMACPP
    fields = {"logit_bias": _biases, "ignore_eos": _ignore_eos}
    bound = {name: Field(name, partial(read, tokenizer)) for name, read in fields.items()}
    return replace(LLAMACPP, fields={**LLAMACPP.fields, **bound})
