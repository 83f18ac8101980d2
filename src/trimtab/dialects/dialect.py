"""`Dialect`: how one API's fields, off values and defaults map onto explicit knobs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trimtab.errors import Fault, KnobError, brief
from trimtab.knobs import Knobs
from trimtab.knobs.check import unknown_knob
from trimtab.knobs.names import join_key, likely_knob, parse_key

_MOST_NAMED = 32  # Unknown fields past this many are only counted, since looking for a near miss is slow.


class Sets(dict[str, Any]):
    """What a field means, where that is more than a value for its own knob."""


@dataclass(frozen=True)
class Field:
    """One of an API's fields that is not simply the knob of its name.

    `read` gets the field's value and then those of `along`. It returns the knob's value, None for unset, or `Sets`,
    and raises ValueError with the API's rule. What it returns still goes through the knob's own check.
    """

    knob: str
    read: Callable[..., Any] = lambda value: value
    along: tuple[str, ...] = ()


class Unsupported(NamedTuple):
    """A field that Trimtab knows and cannot honour, and the values with which it asks for nothing."""

    why: str
    off: tuple[object, ...] = ()


class Reading(NamedTuple):
    knobs: Knobs
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Dialect:
    """Beside `fields`, every core knob is accepted under its own name. `harmless` fields cannot affect the text."""

    name: str
    fields: Mapping[str, Field] = field(default_factory=dict)
    defaults: Knobs = field(default_factory=Knobs)
    harmless: Collection[str] = ()
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)

    def read(self, body: Mapping[str, Any], taken: Collection[str] = ()) -> Reading:
        """The knobs in a body, apart from the fields that the route has `taken`. One KnobError lists every fault."""
        reader = _Reader(self, {key: value for key, value in body.items() if value is not None and key not in taken})
        return reader.read([*taken, *self.fields, *self.harmless, *self.unsupported])


class _Reader:
    def __init__(self, dialect: Dialect, body: Mapping[str, Any]) -> None:
        self._dialect, self._body = dialect, body
        self._values: dict[str, Any] = {}
        self._spelling: dict[str, str] = {}
        self._faults: list[Fault] = []

    def read(self, known: list[str]) -> Reading:
        dialect, body = self._dialect, self._body
        owners = {other: name for name, spec in dialect.fields.items() for other in spec.along}
        unknown: list[str] = []
        for key in dict.fromkeys(owners.get(key, key) for key in body):
            if key in dialect.fields:
                self._adapt(key, "", dialect.fields[key])
            elif key in dialect.unsupported:
                why, off = dialect.unsupported[key]
                if body[key] not in off:
                    self._faults.append(Fault(key, body[key], f"is not supported: {why}"))
            elif key in dialect.harmless:
                continue
            elif len(unknown) > _MOST_NAMED or (parsed := parse_key(key)) is None:
                unknown.append(key)
            elif (spec := dialect.fields.get(key.removeprefix(f"{parsed.stage}_"))) and not spec.along:
                self._adapt(key, parsed.stage, spec)
            else:
                self._set(key, body[key], key)
        warnings = self._judge_unknown(unknown, [*known, *owners])
        try:
            knobs = Knobs.spelt(self._values, self._spelling)
        except KnobError as error:
            self._faults += [replace(fault, value=body.get(fault.key, fault.value)) for fault in error.faults]
        if self._faults:
            raise KnobError(self._faults)
        return Reading(knobs, warnings)

    def _adapt(self, key: str, stage: str, spec: Field) -> None:
        values = [self._body.get(name) for name in (key, *spec.along)]
        spelt = next(name for name in (*reversed(spec.along), key) if name in self._body)
        try:
            meaning = spec.read(*values)
        except KnobError as error:
            self._faults += error.faults
        except ValueError as error:
            self._faults.append(Fault(key if key in self._body else spelt, self._body.get(key, values[-1]), str(error)))
        else:
            for knob, value in meaning.items() if isinstance(meaning, Sets) else [(spec.knob, meaning)]:
                self._set(join_key(stage, knob), value, spelt)

    def _set(self, key: str, value: object, spelt: str) -> None:
        held = self._values.get(key)
        if held is None:
            self._values[key], self._spelling[key] = value, spelt
        elif key.endswith("banned_tokens") and isinstance(held, list) and isinstance(value, list):
            self._values[key] = held + value  # A bias can ban too, and bans add up.
        elif value is not None and value != held:
            self._faults.append(Fault(spelt, self._body[spelt], f"contradicts {self._spelling[key]}; give only one"))

    def _judge_unknown(self, keys: list[str], known: list[str]) -> tuple[str, ...]:
        if len(keys) > _MOST_NAMED:
            rule = f"is one of more than {_MOST_NAMED} unknown fields"
            self._faults.append(Fault(keys[0], self._body[keys[0]], rule))
            return ()
        likely = {key: likely_knob(key, known) for key in keys}
        self._faults += [unknown_knob(key, self._body[key], name) for key, name in likely.items() if name]
        return tuple(f"the unknown field {brief(key)} was ignored" for key in keys)
