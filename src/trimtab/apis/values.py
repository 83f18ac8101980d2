"""Rows, conversions and caveats that several APIs share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trimtab.apis.rows import Caveat, Field, Several, Unsupported, approximate, as_is, impossible
from trimtab.constraints.gbnf import is_gbnf
from trimtab.errors import Fault, KnobError
from trimtab.knobs import Knobs

ANY_OBJECT = {"type": "object"}
ONE_CHOICE = Unsupported("this API's reply holds one choice", (1,))
NO_BEAMS = "there is no beam search"
NO_WATERMARK = Unsupported("text is never watermarked", (False,))
NO_ADAPTERS = Unsupported("the model has no adapters; load them with --lora", ([],))
ONLY_TEXT = Unsupported("the model is text only, but for any pictures", ([], ""))
BEST_OF = Unsupported("ask for several choices with logprobs, and pick one", (1,))


def meaning(sentinel: int, instead: object) -> Callable[[Any], Any]:
    """For an API in which one integer, such as -1, stands for something else."""
    return lambda value: instead if type(value) is int and value == sentinel else value


def signed_seed(value: Any) -> Any:
    """A 64-bit seed. An unsigned one becomes the signed one with the same bits, which is how replies report it."""
    if type(value) is not int or not -(2**63) <= value < 2**64:
        raise ValueError("must be a 64-bit integer")
    return value - 2**64 if value >= 2**63 else value


def unsigned(seed: int) -> int:
    return seed % 2**64


def unless_empty(value: Any) -> Any:
    """An empty list of stops leaves the model's own in place, and an empty grammar is none."""
    return None if value in ("", []) else value


def whole(read: Callable[[Any], Any] = as_is) -> Callable[[Any], Any]:
    """For an integer that may be written as 40.0."""
    return lambda value: read(int(value) if type(value) is float and value.is_integer() else value)


def off_below_zero(value: Any) -> Any:
    return 0 if type(value) in (int, float) and value < 0 else value


def read_length(value: Any) -> Any:
    """-1 is no limit, and -2 is until the context is full."""
    count = whole()(value)
    return None if type(count) is int and count in (-1, -2) else count


def read_stops(stops: Any) -> Any:
    return unless_empty([stop for stop in stops if stop != ""] if isinstance(stops, list) else stops)


def flag(value: Any) -> bool:
    if type(value) is not bool:
        raise ValueError("must be true or false")
    return value


def typed_constraint(grammar: Any) -> Several:
    """TGI's form, which huggingface_hub sends as a chat's `response_format` too."""
    if not isinstance(grammar, dict) or grammar.keys() != {"type", "value"} or grammar["value"] is None:
        raise ValueError("must be an object with just a type and a value")
    kind = grammar["type"]
    value = grammar["value"]
    if kind == "json_schema":
        if not isinstance(value, dict) or value.get("schema") is None:
            raise ValueError("must hold the schema, in value.schema")
        return Several(json_schema=value["schema"])
    if kind not in ("json", "json_object", "regex"):
        raise ValueError('must have the type "json", "json_schema" or "regex"')
    return Several({"regex" if kind == "regex" else "json_schema": value})


def regex_of(choices: Sequence[str]) -> str:
    """A regular expression for exactly these texts. Only what is special in every flavour is escaped."""
    escapes = {ord(sign): f"\\{sign}" for sign in r"\.^$*+?()[]{}|"}
    return f"({'|'.join(choice.translate(escapes) for choice in choices)})"


def biases_by_text_id(biases: Mapping[int, float]) -> dict[str, float]:
    return {str(token): value for token, value in biases.items()}


def bans_as_biases(bias: float) -> Field:
    return Field("logit_bias", "banned_tokens", read=None, write=lambda tokens: dict.fromkeys(map(str, tokens), bias))


def switched_logprobs(*caveats: Caveat, switch: str = "logprobs", count: str = "top_logprobs") -> Field:
    """Log probabilities that one field turns on, with as many alternatives as another says."""

    def read(wanted: Any, alternatives: Any) -> Any:
        if wanted is True:
            return 0 if alternatives is None else alternatives
        if type(wanted) not in (int, bool, type(None)):
            raise ValueError("must be true or false")
        if alternatives and alternatives != wanted:
            raise KnobError([Fault(count, alternatives, f"needs {switch} to be true")])
        return None if wanted is False else wanted  # An integer is the core knob.

    def write(alternatives: int) -> Several:
        return Several({switch: True, count: alternatives})

    return Field(switch, "logprobs", read=read, write=write, companions=(count,), type=bool | int, caveats=caveats)


def _only_checked(value: Any) -> None:
    flag(value)


# Its meaning depends on other fields, which `Dialect.adjust` sees.
DO_SAMPLE = Field("do_sample", "temperature", read=_only_checked, write=None, type=bool)
TEMPERATURE_IF_SAMPLING = Field(
    "temperature", write=lambda value: Several(do_sample=value > 0, temperature=value or None), always=True
)


def at_most(knob: str, most: float) -> Caveat:
    """For a number, or the length of a list."""

    def exceeds(knobs: Knobs) -> bool:
        value = getattr(knobs, knob)
        size = len(value) if isinstance(value, tuple) else value or 0
        return size > most

    return impossible(f"takes {most} at most", exceeds)


def default_length(tokens: int) -> Caveat:
    return approximate(f"stops at {tokens} tokens unless given a limit", lambda knobs: not knobs.max_output_tokens)


ONLY_THINKING = impossible(
    "takes only enable_thinking and reasoning_effort", lambda names: {*names} - {"enable_thinking", "reasoning_effort"}
)
GBNF_ONLY = impossible("reads GBNF, and not Lark", lambda knobs: knobs.grammar and not is_gbnf(knobs.grammar))
STOPS_EARLY = approximate("lets a stop string end the text sooner", lambda k: k.stop and k.min_output_tokens)
ONE_GREEDY_CHOICE = impossible("gives one choice when greedy", lambda knobs: knobs.n > 1 and not knobs.temperature)
