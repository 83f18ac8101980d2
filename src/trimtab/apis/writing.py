"""Writing a request so that it means the same to another API, and listing where it cannot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from trimtab.apis.dialect import Sets
from trimtab.apis.effect import SAMPLING_SWITCHES, idle_tuning, swapped
from trimtab.apis.prompts import DISPENSABLE, LACKS, kind_of, parts_of
from trimtab.apis.target import NULL, Kind, Loss, Sent, Target
from trimtab.core.request import Request
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.steps import SWITCHES

# Knobs that only refine another. An API without one still does that other thing, in the way described.
REFINEMENTS: dict[str, Mapping[object, str] | str] = {
    "penalize_prompt": {True: "penalises repeats of the prompt too", False: "penalises repeats of the output only"},
    "count_prompt": {True: "counts the prompt's tokens too", False: "counts the output's tokens only"},
    "penalty_window": "looks at the whole text",
    "protected_tokens": "spares no token",
    "penalize_newline": "penalises newlines like any token",
    "min_keep": "lets a truncation leave a single token",
    "include_stop": {True: "keeps the stop's text", False: "leaves the stop's text out"},
    "logprobs_mode": {"raw": "reports the model's own", "processed": "reports what its steps leave"},
}


class Written(NamedTuple):
    body: dict[str, Any]
    losses: list[Loss]


def write_request(request: Request, target: Target, *, with_prompt: bool = True) -> Written:
    """The prompt and the effective knobs. The model's name and `stream` are the caller's to add."""
    knobs = request.knobs.over(request.defaults)
    written = write_knobs(knobs.replace(max_output_tokens=None) if request.evaluate_only else knobs, target)
    if request.evaluate_only:  # It is written in the place of the length limit.
        written.losses[:] = [loss for loss in written.losses if loss.knob != "max_output_tokens"]
    parts = parts_of(request)
    if not with_prompt:
        del parts[kind_of(request.prompt)]
    for name, part in parts.items():
        if (sent := target.parts.get(name)) is None:
            kind: Kind = "approximate" if name in DISPENSABLE else "impossible"
            written.losses.append(Loss(name, kind, f"{target.title} {LACKS[name]}"))
        elif _can_send(written, target, name, sent, part, is_on=True):
            _put(written.body, sent.name, sent.write(part))
    return written


def write_knobs(knobs: Knobs, target: Target) -> Written:
    """The fields that mean the same as `knobs`, whose unset ones are at Trimtab's defaults."""
    written, steps = Written({}, []), knobs.steps
    idle = idle_tuning(knobs, steps)
    unused = SAMPLING_SWITCHES if knobs.temperature == 0 else ()
    given = vars(knobs)
    for name in dict.fromkeys((*_never_skipped(target), *given)):
        if name not in KNOBS or name in idle:
            continue
        default = KNOBS[name].default
        is_on = name in given and name not in unused and not knobs.is_off(name)
        is_on = is_on and (name, given[name]) != ("min_keep", 0)  # One token is always kept.
        value = given[name] if is_on else default
        if (sent := target.knobs.get(name)) is None:
            if name != "order" and value != target.fixed.get(name, default):
                written.losses.append(_lacking(target, name))
            continue
        if name not in unused and not _can_send(written, target, name, sent, knobs, is_on=is_on):
            is_on, value = False, default
        if is_on or sent.always:
            _put(written.body, sent.name, sent.write(value), target.knobs_in)
    _put(written.body, "", Sets(target.more(knobs)), target.knobs_in)
    if not target.has_stages:
        written.losses.extend(_stage_losses(knobs, target))
        written.losses.extend(_order_losses(knobs, steps, target))
    return written


@cache
def _never_skipped(target: Target) -> tuple[str, ...]:
    """The knobs to look at even when they are not set."""
    return (*(name for name, sent in target.knobs.items() if sent.always or sent.caveats), *target.fixed)


def _can_send(written: Written, target: Target, name: str, sent: Sent, subject: object, *, is_on: bool) -> bool:
    """Record the caveats that apply. An impossible one makes the others moot."""
    caveats = [caveat for caveat in sent.caveats if (caveat.applies(subject) if caveat.applies else is_on)]
    fatal = [caveat for caveat in caveats if caveat.kind == "impossible"]
    written.losses.extend(Loss(name, kind, f"{target.title} {why}") for kind, why, _ in fatal[:1] or caveats)
    return not fatal


def behaviour(target: Target, refinement: str) -> str:
    """What an API does, given that it has no field for a refinement."""
    words = REFINEMENTS[refinement]
    return words if isinstance(words, str) else words[target.fixed.get(refinement, KNOBS[refinement].default)]


def _lacking(target: Target, name: str) -> Loss:
    if name in REFINEMENTS:
        return Loss(name, "approximate", f"{target.title} {behaviour(target, name)}")
    return Loss(name, "impossible", f"{target.title} has no such setting" + (f" on {target.path}" * bool(target.path)))


def _stage_losses(knobs: Knobs, target: Target) -> Iterator[Loss]:
    for stage in knobs.stages:
        for key in knobs.stage_keys(stage).values():
            yield Loss(key, "impossible", f"{target.title} has no knobs by stage")


def _order_losses(knobs: Knobs, steps: Sequence[str], target: Target) -> Iterator[Loss]:
    order = target.order(knobs) if callable(target.order) else target.order
    # A step that has a knob is reported under that knob.
    if lacking := [step for step in steps if step not in order and step not in SWITCHES]:
        yield Loss("order", "impossible", f"{target.title} has no step {', '.join(lacking)}")
    if pairs := swapped(knobs, steps, order):
        turned = ", and ".join(f"{second} before {first}" for first, second in pairs)
        yield Loss("order", "approximate", f"{target.title} runs {turned}")


def _put(body: dict[str, Any], name: str, value: object, within: str | None = None) -> None:
    """Set a field by its dotted path. Two knobs may share one object or list, as biases and bans do."""
    if isinstance(value, Sets):
        for entry in value.items():
            _put(body, *entry, within)
    elif value is not None:
        *outer, last = filter(None, (name if name[0] == "." or not within else f"{within}.{name}").split("."))
        for part in outer:
            body = body.setdefault(part, {})
        held = body.get(last)
        if isinstance(held, dict) and isinstance(value, dict):  # A ban, which is the lower, beats a bias.
            value = held | value | {key: min(held[key], value[key]) for key in held.keys() & value.keys()}
        elif isinstance(held, list) and isinstance(value, list):
            value = held + value
        body[last] = None if value is NULL else value
