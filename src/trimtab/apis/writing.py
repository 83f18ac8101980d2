"""Writing a request so that it means the same to another API, and listing where it cannot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.pictures import with_picture_parts
from trimtab.apis.prompts import DISPENSABLE, LACKS, kind_of, parts_of
from trimtab.apis.rows import NULL, Field, LossKind, Several
from trimtab.core.request import Chat, Request
from trimtab.knobs import CONSTRAINTS, KNOBS, Knobs
from trimtab.knobs.effect import SAMPLING_SWITCHES, is_idle, swapped
from trimtab.knobs.knobs import ID_KNOBS
from trimtab.knobs.steps import SWITCHES
from trimtab.text.messages import developer_as_system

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
_MAY_BE_LARGE = {*CONSTRAINTS, *ID_KNOBS, "banned_phrases"}


class Loss(NamedTuple):
    """A knob, or another part of a request, that will not mean the same. An impossible one is not sent."""

    knob: str
    kind: LossKind
    why: str

    def __str__(self) -> str:
        return f"{self.knob} {'is approximated' if self.kind == 'approximate' else 'cannot be done'}: {self.why}"


class Translation(NamedTuple):
    """POST `body` to the path `route`, which is None for a library. `warnings` come from reading the source."""

    route: str | None
    body: Json
    losses: tuple[Loss, ...]
    warnings: tuple[str, ...] = ()

    def losing(self, *losses: Loss) -> Translation:
        return self._replace(losses=(*self.losses, *losses))


def write_request(request: Request, target: Dialect, *, with_prompt: bool = True) -> tuple[Json, list[Loss]]:
    """The prompt and the effective knobs. The model's name and `stream` are the caller's to add."""
    knobs = request.knobs.over(request.defaults)
    if knobs.template_date and not isinstance(request.prompt, Chat):  # Only a chat template reads it.
        knobs = knobs.replace(template_date=None)
    if request.evaluate_only:  # It is written in the place of the length limit.
        writer = _writer_with(knobs.replace(max_output_tokens=None), target)
        writer.losses = [loss for loss in writer.losses if loss.knob != "max_output_tokens"]
    else:
        writer = _writer_with(knobs, target)
    for name, part in parts_of(request).items():
        if name == "messages" and not target.has_developer_role:
            part = developer_as_system(part)
        if name == "messages" and request.pictures:
            part = with_picture_parts(part, request.pictures, target.picture_roles)
        if with_prompt or name != kind_of(request.prompt):
            writer.write_part(name, part)
    return writer.finish()


def write_knobs(knobs: Knobs, target: Dialect) -> tuple[Json, list[Loss]]:
    """The fields that mean the same as `knobs`, whose unset ones are at Trimtab's defaults."""
    return _writer_with(knobs, target).finish()


def behaviour(target: Dialect, refinement: str) -> str:
    """What an API does, given that it has no field for a refinement."""
    words = REFINEMENTS[refinement]
    return words if isinstance(words, str) else words[target.fixed.get(refinement, KNOBS[refinement].default)]


def _writer_with(knobs: Knobs, target: Dialect) -> _BodyWriter:
    """A client tends to send the same knobs each time, so all but the seed are written once, unless they are large."""
    writer = _BodyWriter(target)
    if knobs.stages or not _MAY_BE_LARGE.isdisjoint(knobs.given):
        writer.write_knobs(knobs)
        return writer
    unseeded = tuple((name, getattr(knobs, name)) for name in knobs.given if name != "seed")
    body, losses = _written_once(unseeded, target)
    writer.body = json.loads(body)
    writer.write_knob("seed", knobs)
    writer.losses += losses
    return writer


@lru_cache(maxsize=64)
def _written_once(values: tuple[tuple[str, object], ...], target: Dialect) -> tuple[str, tuple[Loss, ...]]:
    """The body is kept as JSON, so that each caller gets a copy of its own."""
    writer = _BodyWriter(target)
    writer.write_knobs(Knobs(**dict(values)))
    return json.dumps(writer.body), tuple(writer.losses)


@cache
def _never_skipped(target: Dialect) -> tuple[str, ...]:
    """The knobs to look at even when they are not set."""
    return (*(name for name, row in target.knobs.items() if row.always or row.caveats), *target.fixed)


class _BodyWriter:
    def __init__(self, target: Dialect) -> None:
        self._target = target
        self.body: Json = {}
        self.losses: list[Loss] = []

    def write_part(self, name: str, part: object) -> None:
        row = self._target.parts.get(name)
        if row is None:
            is_only_effort = isinstance(part, Mapping) and [*part] == ["reasoning_effort"]  # That is a hint.
            self._lose(name, "approximate" if name in DISPENSABLE or is_only_effort else "impossible", LACKS[name])
        elif row.write and self._can_send(row, part, is_on=True):
            self._put(row.name, row.write(part), holder=None)

    def write_knobs(self, knobs: Knobs) -> None:
        target = self._target
        steps = knobs.steps
        for name in dict.fromkeys((*_never_skipped(target), *knobs.given)):
            if not is_idle(name, knobs, steps):
                self.write_knob(name, knobs)
        self._put("", Several(target.derived(knobs)), target.knobs_in)
        if not target.has_stages:
            for stage in knobs.stages:
                for key in knobs.stage_keys(stage).values():
                    self._lose(key, "impossible", "has no knobs by stage")
            self._compare_order(knobs, steps)

    def finish(self) -> tuple[Json, list[Loss]]:
        for name, caveat in self._target.complete(self.body):
            self._lose(name, caveat.kind, caveat.why)
        return self.body, self.losses

    def write_knob(self, name: str, knobs: Knobs) -> None:
        target = self._target
        default = KNOBS[name].default
        unused = knobs.temperature == 0 and name in SAMPLING_SWITCHES
        is_on = not unused and not knobs.is_off(name)
        row = target.knobs.get(name)
        if row is None or row.write is None:
            value = getattr(knobs, name) if is_on else default
            if name != "order" and value != target.fixed.get(name, default):
                self._lack(name)
            return
        if not unused and not self._can_send(row, knobs, is_on=is_on):
            is_on = False
        if is_on or row.always:
            self._put(row.name, row.write(getattr(knobs, name) if is_on else default), target.knobs_in)

    def _can_send(self, row: Field, subject: object, *, is_on: bool) -> bool:
        """Record the caveats that apply. An impossible one makes the others moot."""
        if not row.caveats:
            return True
        caveats = [caveat for caveat in row.caveats if (caveat.applies(subject) if caveat.applies else is_on)]
        fatal = [caveat for caveat in caveats if caveat.kind == "impossible"]
        for caveat in fatal[:1] or caveats:
            self._lose(row.knob, caveat.kind, caveat.why)
        return not fatal

    def _lack(self, name: str) -> None:
        if name in REFINEMENTS:
            self._lose(name, "approximate", behaviour(self._target, name))
        elif self._target.path:
            self._lose(name, "impossible", f"has no such setting on {self._target.path}")
        else:
            self._lose(name, "impossible", "has no such setting")

    def _compare_order(self, knobs: Knobs, steps: Sequence[str]) -> None:
        order = self._target.order(knobs) if callable(self._target.order) else self._target.order
        # A step that has a knob is reported under that knob.
        if lacking := [step for step in steps if step not in order and step not in SWITCHES]:
            self._lose("order", "impossible", f"has no step {', '.join(lacking)}")
        if pairs := swapped(knobs, steps, order):
            turned = ", and ".join(f"{second} before {first}" for first, second in pairs)
            self._lose("order", "approximate", f"runs {turned}")

    def _lose(self, name: str, kind: LossKind, why: str) -> None:
        self.losses.append(Loss(name, kind, f"{self._target.title} {why}"))

    def _put(self, path: str, value: object, holder: str | None) -> None:
        """Set a field by its dotted path. Two knobs may share one object or list, as biases and bans do."""
        if isinstance(value, Several):
            for name, each in value.items():
                self._put(name, each, holder)
            return
        if value is None:
            return
        if holder and path not in self._target.outer:
            path = f"{holder}.{path}"
        *outer, last = path.split(".")
        place = self.body
        for name in outer:
            place = place.setdefault(name, {})
        held = place.get(last)
        if isinstance(held, dict) and isinstance(value, dict):  # A ban, which is the lower, beats a bias.
            value = held | value | {key: min(held[key], value[key]) for key in held.keys() & value.keys()}
        elif isinstance(held, list) and isinstance(value, list):
            value = held + value
        place[last] = None if value is NULL else value
