"""`Knobs`: a checked, frozen set of generation settings."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, NoReturn

from trimtab.errors import Fault, KnobError, brief
from trimtab.knobs.check import CheckedKnobs, add_implied_bans, check, overlay, yielding
from trimtab.knobs.declaration import CONSTRAINTS, KNOBS, Declaration
from trimtab.knobs.frozen import thaw
from trimtab.knobs.names import STAGE_NAME, join_key, parse_key
from trimtab.knobs.presets import PRESETS
from trimtab.knobs.steps import CUSTOM_STEPS, DEFAULT_ORDER, PENALTY_STEPS, SWITCHES

ID_KNOBS = ("logit_bias", "banned_tokens", "allowed_tokens", "protected_tokens", "stop_token_ids")


def fresh_seed() -> int:
    """Within 53 bits, so that a JavaScript client can send it back unchanged."""
    return int.from_bytes(os.urandom(8)) % 2**53


class Knobs(Declaration):
    """Generation settings, checked once. Every knob is an attribute; docs/knobs.md lists them.

    `None` is the same as leaving a key out, and `<stage>_<knob>` sets a knob for one stage.
    Raises `KnobError`, which lists every fault.
    """

    _checked: CheckedKnobs
    stage: str  # The stage that `for_stage` chose, which has noise of its own; otherwise empty.

    def __init__(self, /, **values: object) -> None:
        self._adopt(check(values, {}), "")

    def _adopt(self, checked: CheckedKnobs, stage: str) -> Knobs:
        vars(self).update(checked.stages.get("", {}), _checked=checked, stage=stage)
        return self

    @classmethod
    def _of(cls, checked: CheckedKnobs, stage: str) -> Knobs:
        return cls.__new__(cls)._adopt(checked, stage)

    @classmethod
    def spelt(cls, values: Mapping[str, object], spelling: Mapping[str, str]) -> Knobs:
        """Knobs whose faults and warnings use other names, such as another API's: `spelling` maps a key to its name."""
        return cls._of(check(values, spelling), "")

    @classmethod
    def preset(cls, name: str) -> Knobs:
        """A built-in preset: "llamacpp" or "llamasharp"."""
        if not isinstance(name, str) or name not in PRESETS:
            raise KnobError([Fault("preset", name, f"must be one of {', '.join(PRESETS)}")])
        return cls(**PRESETS[name])

    @property
    def warnings(self) -> tuple[str, ...]:
        """What was accepted but may surprise, such as two aliases with different values."""
        return tuple(self._checked.warnings)

    @property
    def given(self) -> Collection[str]:
        """The knobs that are set, other than for a single stage."""
        return self._checked.stages.get("", {}).keys()

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that have knobs of their own."""
        return tuple(stage for stage, values in self._checked.stages.items() if stage and values)

    @property
    def constraint(self) -> str | None:
        """The name of the constraint knob that is set, if one is."""
        return next((name for name in CONSTRAINTS if name in vars(self)), None)

    @property
    def steps(self) -> tuple[str, ...]:
        """The steps that are on, in the order in which they run. Masks come before all of them."""
        names = (*self.order, *(name for name in DEFAULT_ORDER if name not in self.order))
        if self.temperature == 0:
            names = tuple(name for name in names if name in PENALTY_STEPS or name in CUSTOM_STEPS)
        switched = {knob for knob in self.given if not self.is_off(knob)}
        return tuple(name for name in names if name not in SWITCHES or not switched.isdisjoint(SWITCHES[name]))

    def is_off(self, knob: str) -> bool:
        """Whether a knob holds its default, or a value that means the same."""
        value = getattr(self, knob)
        same = (knob == "adaptive_target" and value < 0) or (knob == "min_keep" and value == 0)
        return bool(same or value == KNOBS[knob].default)

    def to_dict(self) -> dict[str, Any]:
        """Only what was set, under the knobs' own names, as plain data. `Knobs(**it)` equals these knobs."""
        return {key: thaw(value) for key, value in self._flat().items()}

    def replace(self, /, **changes: object) -> Knobs:
        """A copy with some knobs changed. `None` unsets one."""
        replaced = {join_key(key.stage, key.knob) for key in map(parse_key, changes) if key}
        kept = {key: value for key, value in self._flat().items() if key not in replaced}
        spelling = {key: self.spelling(key) for key in kept}
        return self._of(check(kept | changes, spelling, trusted=kept.keys() - changes.keys()), self.stage)

    def seeded(self) -> Knobs:
        """These knobs, with a fresh seed if they have none."""
        if self.seed is not None:
            return self
        checked = self._checked
        stages = checked.stages | {"": checked.in_stage("") | {"seed": fresh_seed()}}
        return self._of(CheckedKnobs(stages, checked.spelling | {"seed": "seed"}, checked.warnings), self.stage)

    def over(self, defaults: Knobs) -> Knobs:
        """These knobs, with `defaults` filling in what they leave unset and do not contradict."""
        upper = self._checked
        lower = defaults._checked
        if not (lower.spelling or lower.warnings or defaults.stage):  # Nothing is set there.
            return self
        merged = CheckedKnobs({}, lower.spelling | upper.spelling, lower.warnings + upper.warnings)
        shared = upper.stages.get("", {})
        below = yielding(lower.stages.get("", {}), shared)
        for stage in filter(None, lower.stages | upper.stages):
            own = upper.stages.get(stage, {})
            above = overlay(own, shared)
            filled = overlay(above, yielding(lower.stages.get(stage, {}), above))
            merged.stages[stage] = {name: value for name, value in filled.items() if name in own or name not in shared}
            below = yielding(below, filled)  # A stage inherits the shared defaults, so they yield to it too.
        merged.stages = {"": overlay(shared, below), **merged.stages}
        add_implied_bans(merged, upper, lower)
        return self._of(merged, self.stage or defaults.stage)

    def for_stage(self, stage: str) -> Knobs:
        """The knobs of one stage: `<stage>_<knob>` where it is set, and else `<knob>`."""
        if not isinstance(stage, str) or not STAGE_NAME.fullmatch(stage):
            raise KnobError([Fault("stage", stage, "must be lower-case words joined by underscores")])
        checked = self._checked
        values = checked.in_stage(stage)
        spelling = {name: checked.spelt(stage, name) for name in values}
        return self._of(CheckedKnobs({"": values}, spelling, checked.warnings), stage)

    def stage_keys(self, stage: str) -> dict[str, str]:
        """The knobs that one stage sets for itself, each with its full key."""
        return {knob: join_key(stage, knob) for knob in self._checked.stages.get(stage, ())}

    def spelling(self, key: str) -> str:
        """How the caller spelt a key of `to_dict`."""
        return self._checked.spelling.get(key, key)

    def fault(self, key: str, rule: str) -> Fault:
        """A fault in one of these knobs that shows only later, against a model or an engine."""
        return Fault(self.spelling(key), thaw(self._flat().get(key, getattr(self, key, None))), rule)

    def check_ids(self, vocab_size: int) -> None:
        """Raise KnobError unless every token id, in every stage, is in the vocabulary."""
        faults = [
            self.fault(key, f"token {brief(largest)} does not exist; ids go from 0 to {vocab_size - 1}")
            for key, largest in self._largest_ids.items()
            if largest >= vocab_size
        ]
        if faults:
            raise KnobError(faults)

    @cached_property
    def _largest_ids(self) -> dict[str, int]:
        largest: dict[str, int] = {}
        for stage, values in self._checked.stages.items():
            breakers = (run for run in values.get("dry_sequence_breakers", ()) if not isinstance(run, str))
            lists: dict[str, Iterable[int]] = {name: values.get(name, ()) for name in ID_KNOBS}
            lists["dry_sequence_breakers"] = (token for run in breakers for token in run)
            largest |= {join_key(stage, name): max(ids, default=0) for name, ids in lists.items()}
        return largest

    def _flat(self) -> dict[str, Any]:
        stages = self._checked.stages
        return {join_key(stage, name): value for stage in stages for name, value in stages[stage].items()}

    def _identity(self) -> tuple[str, dict[str, Any]]:
        # A schema is compared as text: the order of its properties shapes the output, and its true is not 1.
        flat = self._flat().items()
        return self.stage, {key: json.dumps(value) if key.endswith("json_schema") else value for key, value in flat}

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Knobs are frozen; use knobs.replace({name}=...)")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Knobs are frozen; use knobs.replace({name}=None)")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Knobs) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self.stage, frozenset(self._flat().items())))

    def __repr__(self) -> str:
        values = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"Knobs({values})" + (f".for_stage({self.stage!r})" if self.stage else "")
