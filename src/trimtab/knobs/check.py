"""The one check that every knob passes through, from the library, the command line or the server."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trimtab.errors import Fault, KnobError, brief
from trimtab.knobs.declaration import CONSTRAINTS, KNOBS
from trimtab.knobs.names import join_key, likely_knob, parse_key
from trimtab.knobs.sharing import SharedWork

Values = dict[str, Any]
_BANS = "banned_tokens"
_MOST_STAGES = 64  # Each is checked with the shared knobs, so their number bounds the work.
_MOST_GUESSES = 32  # Looking for a near miss is slow.
_ALL_BANNED = SharedWork[bool]()
_JOINED_BANS = SharedWork[tuple[int, ...]]()


@dataclass
class CheckedKnobs:
    """Values by stage ("" for all stages) and knob, how each was spelt, and what the caller should hear."""

    stages: dict[str, Values] = field(default_factory=dict)
    spelling: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def in_stage(self, stage: str) -> Values:
        """It must not be changed."""
        shared = self.stages.get("", {})
        return overlay(self.stages.get(stage, {}), shared) if stage else shared

    def spelt(self, stage: str, knob: str) -> str:
        return self.spelling[join_key(stage if knob in self.stages.get(stage, ()) else "", knob)]


def check(given: Mapping[str, object], spelling: Mapping[str, str], trusted: Collection[str] = ()) -> CheckedKnobs:
    """Check each key, then the keys together. Raises one KnobError that lists every fault.

    `spelling` holds the caller's own name for any key that stands in for it. The `trusted` keys hold values that
    have passed before.
    """
    faults: list[Fault] = []
    candidates: dict[tuple[str, str], list[tuple[int, str, Any]]] = {}
    stages = {""}
    for name, value in given.items():
        if value is None:
            continue
        spelt = spelling.get(name, name)
        if (key := parse_key(name)) is None:
            faults.append(unknown_knob(spelt, value, likely_knob(spelt) if len(faults) < _MOST_GUESSES else None))
            continue
        stages.add(key.stage)
        if len(stages) - 1 > _MOST_STAGES:
            raise KnobError([*faults, Fault(spelt, value, f"makes more than {_MOST_STAGES} stages")])
        try:
            entry = (key.rank, spelt, value if name in trusted else KNOBS[key.knob].check(value))
        except ValueError as error:
            faults.append(Fault(spelt, value, str(error)))
        else:
            candidates.setdefault((key.stage, key.knob), []).append(entry)

    checked = CheckedKnobs()
    for (stage, knob), entries in candidates.items():
        (_, spelt, value), *others = sorted(entries, key=lambda entry: entry[0])
        checked.stages.setdefault(stage, {})[knob] = value
        checked.spelling[join_key(stage, knob)] = spelt
        checked.warnings += [
            f"{spelt}={brief(value)} wins over its alias {alias}={brief(lost)}"
            for _, alias, lost in others
            if lost != value
        ]
    for stage in checked.stages:
        effective = checked.in_stage(stage)
        for knob, rule, other in _conflicts(effective):
            fault = Fault(checked.spelt(stage, knob), effective[knob], rule.format(checked.spelt(stage, other)))
            if fault not in faults:
                faults.append(fault)
    if faults:
        raise KnobError(faults)
    return checked


def unknown_knob(key: str, value: object, likely: str | None) -> Fault:
    return Fault(key, value, f"is not a knob; did you mean {likely}?" if likely else "is not a knob")


def overlay(upper: Values, lower: Values) -> Values:
    """`lower` with `upper` on top. There is one constraint at most, so one above replaces any below."""
    if not upper.keys().isdisjoint(CONSTRAINTS):
        lower = {name: value for name, value in lower.items() if name not in CONSTRAINTS}
    return lower | upper


def yielding(lower: Values, upper: Values) -> Values:
    """`lower` without the values that would contradict `upper`. A length limit stays, and rises to the minimum."""
    least = upper.get("min_output_tokens", 0)
    if lower.get("max_output_tokens", least) < least:
        lower = lower | {"max_output_tokens": least}
    clashing = {name for knob, _, other in _conflicts(overlay(upper, lower)) for name in (knob, other)} - set(upper)
    return {name: value for name, value in lower.items() if name not in clashing}


def add_implied_bans(merged: CheckedKnobs, upper: CheckedKnobs, lower: CheckedKnobs) -> None:
    """Bans that were spelt as another knob, such as a bias of −100, do not lift those of `lower`."""
    for stage in merged.stages:
        above = upper.in_stage(stage)
        below = lower.in_stage(stage)
        if _BANS in above and _BANS in below:
            key = parse_key(upper.spelt(stage, _BANS))
            if key and key.knob != _BANS:
                merged.stages[stage][_BANS] = _joined(below[_BANS], above[_BANS])
                merged.spelling[join_key(stage, _BANS)] = lower.spelt(stage, _BANS)


def _joined(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    return _JOINED_BANS.result((first, second), lambda: tuple(dict.fromkeys(first + second)))


def _conflicts(values: Values) -> Iterator[tuple[str, str, str]]:
    """Each knob that contradicts another: its name, the rule with a place for the other's name, and the other."""
    most = values.get("max_output_tokens")
    if most is not None and values.get("min_output_tokens", 0) > most:
        yield "min_output_tokens", f"must not exceed {{}}={brief(most)}", "max_output_tokens"
    constraints = [name for name in CONSTRAINTS if name in values]
    for name in constraints[1:]:
        yield name, "cannot be combined with {}; give at most one constraint", constraints[0]
    allowed = values.get("allowed_tokens")
    banned = values.get("banned_tokens")
    if allowed and banned and _ALL_BANNED.result((allowed, banned), lambda: set(allowed) <= set(banned)):
        yield "allowed_tokens", "are all in {}, which leaves nothing to draw", "banned_tokens"
