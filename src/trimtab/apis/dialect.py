"""`Dialect`: how one API's fields, off values and defaults map onto explicit knobs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trimtab.apis.body import Body
from trimtab.core.request import Prompt, Request
from trimtab.errors import Fault, KnobError, brief
from trimtab.knobs import Knobs
from trimtab.knobs.check import unknown_knob
from trimtab.knobs.names import join_key, likely_knob, parse_key

MOST_NAMED = 32  # Unknown fields past this many are only counted, since looking for a near miss is slow.


class Sets(dict[str, Any]):
    """Several values by name, where a field or a knob stands for more than one."""


@dataclass(frozen=True)
class Field:
    """One of an API's fields that is not simply the knob of its name.

    `read` gets the field's value and then those of `along`. It returns the knob's value, None for unset, or `Sets`,
    and raises ValueError with the API's rule. What it returns still goes through the knob's own check.
    `schema` is the field's JSON Schema, where its type is not the knob's.
    """

    knob: str
    read: Callable[..., Any] = lambda value: value
    along: tuple[str, ...] = ()
    schema: Mapping[str, Any] | None = None


class Unsupported(NamedTuple):
    """A field that Trimtab knows and cannot honour, and the values with which it asks for nothing."""

    why: str
    off: tuple[object, ...] = ()


@dataclass(frozen=True)
class Reading:
    """`knobs` are what the body sets, and `defaults` what its API would assume."""

    knobs: Knobs
    defaults: Knobs
    warnings: tuple[str, ...] = ()
    evaluate_only: bool = False

    def assuming(self, **defaults: object) -> Reading:
        return replace(self, defaults=self.defaults.replace(**defaults))

    def overriding(self, values: Mapping[str, Any], why: str) -> Reading:
        """With knobs held at `values`, and a warning for each that the body set otherwise."""
        given = self.knobs.to_dict()
        lost = [name for name, value in values.items() if given.get(name, value) != value]
        warnings = (f"{self.knobs.spelling(name)} does nothing, since {why}" for name in lost)
        return replace(self, knobs=self.knobs.replace(**values), warnings=(*self.warnings, *warnings))

    def requests(self, prompts: Sequence[Prompt], **options: Any) -> list[Request]:
        options |= {"evaluate_only": self.evaluate_only, "warnings": self.warnings}
        return [Request(prompt, self.knobs, self.defaults, **options) for prompt in prompts]


@dataclass(frozen=True)
class Dialect:
    """Beside `fields`, every core knob is accepted under its own name. A nested field goes by its dotted path."""

    name: str
    fields: Mapping[str, Field] = field(default_factory=dict)
    defaults: Knobs = field(default_factory=Knobs)
    harmless: Collection[str] = ()  # These cannot affect the text.
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    knobs_in: str | None = None  # The object that holds the knobs, if not the body itself,
    outer: Collection[str] = ()  # and the fields that stay outside it.
    zero_evaluates: Collection[str] = ()  # Length limits whose 0 asks for the prompt to be evaluated, and no more.
    # What depends on several fields, done once each has passed its own check.
    settle: Callable[[Reading, Mapping[str, Any]], Reading] = lambda reading, fields: reading

    def read(self, body: Body | Mapping[str, Any]) -> Reading:
        """The knobs in what a route has left unread, or in a flat mapping. One KnobError lists every fault."""
        if not isinstance(body, Body):
            return replace(self, knobs_in=None).read(Body(body))
        reader = _Reader(self, body)
        return self.settle(reader.read(), reader.fields)


class _Reader:
    def __init__(self, dialect: Dialect, body: Body) -> None:
        self._dialect, self._body = dialect, body
        self._values: dict[str, Any] = {}
        self._spelling: dict[str, str] = {}
        self._faults: list[Fault] = []
        self._owners = {other: name for name, spec in dialect.fields.items() for other in spec.along}
        self.fields = self._unnested(dialect.knobs_in) if dialect.knobs_in else body.unread()

    def _unnested(self, holder: str) -> dict[str, Any]:
        dialect, fields = self._dialect, {}
        self._body.inner(holder)
        for path, value in self._body.unread().items():
            key = path.removeprefix(f"{holder}.")
            if key == path and key not in dialect.outer and (key in dialect.fields or self._is_knob(key)):
                self._faults.append(Fault(key, value, f"belongs in {holder}"))
            else:
                fields[key] = value
        return fields

    def _is_knob(self, key: str) -> bool:
        return key not in self._dialect.harmless and key not in self._dialect.unsupported and bool(parse_key(key))

    def read(self) -> Reading:
        dialect, fields = self._dialect, self.fields
        zeros = [key for key in dialect.zero_evaluates if type(fields.get(key)) in (int, float) and fields[key] == 0]
        unknown: list[str] = []
        for key in dict.fromkeys(self._owners.get(key, key) for key in fields if key not in zeros):
            if key in dialect.fields:
                self._adapt(key, "", dialect.fields[key])
            elif key in dialect.unsupported:
                why, off = dialect.unsupported[key]
                if fields[key] not in off:
                    self._faults.append(Fault(key, fields[key], f"is not supported: {why}"))
            elif key in dialect.harmless:
                continue
            elif len(unknown) > MOST_NAMED or (parsed := parse_key(key)) is None:
                unknown.append(key)
            elif (spec := dialect.fields.get(key.removeprefix(f"{parsed.stage}_"))) and not spec.along:
                self._adapt(key, parsed.stage, spec)
            else:
                self._set(key, fields[key], key)
        warnings = (*self._body.warnings, *self._judge_unknown(unknown))
        try:
            knobs = Knobs.spelt(self._values, self._spelling)
        except KnobError as error:
            self._faults += [replace(fault, value=fields.get(fault.key, fault.value)) for fault in error.faults]
        if self._faults:
            raise KnobError(self._faults)
        if zeros and knobs.max_output_tokens:
            raise KnobError([Fault(zeros[0], 0, f"contradicts {knobs.spelling('max_output_tokens')}; give only one")])
        return Reading(knobs, dialect.defaults, warnings, bool(zeros))

    def _adapt(self, key: str, stage: str, spec: Field) -> None:
        present = [name for name in (key, *spec.along) if name in self.fields]
        try:
            meaning = spec.read(*map(self.fields.get, (key, *spec.along)))
        except KnobError as error:
            self._faults += error.faults
        except ValueError as error:
            self._faults.append(Fault(present[0], self.fields[present[0]], str(error)))
        else:
            for knob, value in meaning.items() if isinstance(meaning, Sets) else [(spec.knob, meaning)]:
                self._set(join_key(stage, knob), value, present[-1])

    def _set(self, key: str, value: object, spelt: str) -> None:
        held = self._values.get(key)
        if held is None:
            self._values[key], self._spelling[key] = value, spelt
        elif key.endswith("banned_tokens") and isinstance(held, list) and isinstance(value, list):
            self._values[key] = held + value  # A bias can ban too, and bans add up.
            if spelt == key:  # Named outright, they replace a server's.
                self._spelling[key] = spelt
        elif value is not None and value != held:
            self._faults.append(Fault(spelt, self.fields[spelt], f"contradicts {self._spelling[key]}; give only one"))

    def _judge_unknown(self, keys: list[str]) -> list[str]:
        if len(keys) > MOST_NAMED:
            rule = f"is one of more than {MOST_NAMED} unknown fields"
            self._faults.append(Fault(keys[0], self.fields[keys[0]], rule))
            return []
        dialect = self._dialect
        for key in keys:
            known = {*self._body.names(), *dialect.fields, *dialect.harmless, *dialect.unsupported, *self._owners}
            if likely := likely_knob(key, known - {key}):
                self._faults.append(unknown_knob(key, self.fields[key], likely))
        return list(map(ignored, keys))


def ignored(key: str) -> str:
    return f"the unknown field {brief(key)} was ignored"
