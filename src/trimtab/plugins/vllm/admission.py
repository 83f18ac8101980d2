"""Checking a request's knobs in vLLM's front end, where a fault can still be answered."""

from __future__ import annotations

import json
from typing import Any

from trimtab.apis.vllm import wire
from trimtab.core.stages import stage_faults
from trimtab.errors import Fault, KnobError, RequestError, bad_field
from trimtab.knobs import Knobs
from trimtab.knobs.names import ANSWER
from trimtab.plugins.vllm.model import HostedModel

# vLLM's own sampling fields, which are also names of knobs, and the value of each that does nothing.
_SAMPLING_FIELDS = {
    **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1.0),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), 0.0),
    **dict.fromkeys(("seed", "logit_bias", "allowed_token_ids"), None),
    "top_k": 0,
}
# The whole batch waits while a worker looks for a request's breakers.
_MOST_BREAKERS = 256
_LONGEST_BREAKER = 1024


def is_addressed(params: Any) -> bool:
    return not {wire.KNOBS, wire.PROBE}.isdisjoint(params.extra_args or ())


def admit(params: Any, model: HostedModel) -> None:
    """Check the knobs, and move vLLM's own sampling fields under them, so that no step runs twice.

    Admitting the same `SamplingParams` again changes nothing more.
    """
    if wire.PROBE in params.extra_args:
        described = {"version": wire.VERSION, "vocab_size": model.vocab_size, "stages": model.stages}
        raise RequestError(wire.GREETING + json.dumps(described))
    knobs = _given_knobs(params).over(_knobs_in_fields(params))
    _check(knobs, _first_choice(params), model)

    params.extra_args = {**params.extra_args, wire.KNOBS: json.dumps(knobs.to_dict())}
    for name, neutral in _SAMPLING_FIELDS.items():
        setattr(params, name, neutral)
    if params.n > 1 and knobs.seed is not None:
        params.seed = 0  # vLLM adds each choice's index to it, which is all that tells them apart in a worker.
    if model.spare_token is not None:
        params.stop_token_ids = list(dict.fromkeys([*(params.stop_token_ids or ()), model.spare_token]))
        params.__post_init__()  # It derives the sets that vLLM's scheduler reads.
    if getattr(params, wire.GUARD_FIELD) == wire.GUARD_VALUE:
        setattr(params, wire.GUARD_FIELD, 0)


def admitted(params: Any, model: HostedModel) -> tuple[Knobs, int]:
    """In a worker: the knobs and the choice. They are checked again, since not every front end calls `admit`."""
    knobs = _given_knobs(params)
    choice = _first_choice(params) + (params.seed or 0)
    _check(knobs, choice, model)
    return knobs, choice


def _given_knobs(params: Any) -> Knobs:
    given = params.extra_args[wire.KNOBS]
    try:
        values = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        values = None
    if isinstance(values, Knobs):
        return values
    if not isinstance(values, dict):
        raise bad_field(f"vllm_xargs.{wire.KNOBS}", given, "must be a JSON object of knobs, as a string")
    return Knobs(**values)


def _knobs_in_fields(params: Any) -> Knobs:
    values = {name: getattr(params, name) for name in _SAMPLING_FIELDS}
    values["top_k"] = max(params.top_k, 0)  # vLLM also takes -1 for off.
    return Knobs(**{name: value for name, value in values.items() if value != _SAMPLING_FIELDS[name]})


def _first_choice(params: Any) -> int:
    choice = params.extra_args.get(wire.FIRST_CHOICE, 0)
    if type(choice) is not int or choice < 0:
        raise bad_field(f"vllm_xargs.{wire.FIRST_CHOICE}", choice, "must be an integer ≥ 0")
    return choice


def _check(knobs: Knobs, choice: int, model: HostedModel) -> None:
    if faults := stage_faults(knobs, model.stages) or _loop_faults(knobs):
        raise KnobError(faults)
    knobs.check_ids(model.vocab_size)
    for staged in (knobs, *map(knobs.for_stage, knobs.stages)):
        breakers = staged.dry_sequence_breakers
        if len(breakers) > _MOST_BREAKERS or any(len(breaker) > _LONGEST_BREAKER for breaker in breakers):
            rule = f"may hold {_MOST_BREAKERS} breakers, each of at most {_LONGEST_BREAKER} characters or tokens"
            raise KnobError([staged.fault("dry_sequence_breakers", rule)])
    if model.tokenizer is None:
        model.sampler(knobs, ANSWER, choice)  # It names the knobs that need one.


def _loop_faults(knobs: Knobs) -> list[Fault]:
    names = dict.fromkeys((*wire.VLLM_FIELDS, *knobs.given))  # First those that the caller can put right.
    turned_on = (name for name in names if not knobs.is_off(name))
    faults = [knobs.fault(name, rule) for name in turned_on if (rule := wire.refusal(name))]
    for stage in knobs.stages:
        keys = (key for name, key in knobs.stage_keys(stage).items() if wire.refusal(name))
        faults += [knobs.fault(key, "cannot differ by stage inside vLLM") for key in keys]
    return faults
