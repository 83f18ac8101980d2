"""Reading a body's fields into knobs, by a dialect's table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import is_typeddict

from trimtab.apis.body import MOST_NAMED, Body, Json, ignored
from trimtab.core.request import Prompt, Request
from trimtab.errors import Fault, KnobError, bad_field
from trimtab.knobs import Knobs
from trimtab.knobs.check import unknown_knob
from trimtab.knobs.names import join_key, likely_knob, parse_key

if TYPE_CHECKING:
    from trimtab.apis.dialect import Dialect, Field


class Several(dict[str, Any]):
    """Values by name, where one field stands for several knobs, or one knob for several fields."""


@dataclass(frozen=True)
class ParsedKnobs:
    """`knobs` are what the body sets, and `defaults` what its API would assume."""

    knobs: Knobs
    defaults: Knobs
    warnings: tuple[str, ...] = ()
    evaluate_only: bool = False

    def assuming(self, **defaults: object) -> ParsedKnobs:
        return replace(self, defaults=self.defaults.replace(**defaults))

    def overriding(self, values: Mapping[str, Any], why: str) -> ParsedKnobs:
        """With knobs held at `values`, and a warning for each that the body set otherwise."""
        given = self.knobs.to_dict()
        lost = [name for name, value in values.items() if given.get(name, value) != value]
        warnings = (f"{self.knobs.spelling(name)} does nothing, since {why}" for name in lost)
        return replace(self, knobs=self.knobs.replace(**values), warnings=(*self.warnings, *warnings))

    def requests(self, prompts: Sequence[Prompt], **options: Any) -> list[Request]:
        options |= {"evaluate_only": self.evaluate_only, "warnings": self.warnings}
        return [Request(prompt, self.knobs, self.defaults, **options) for prompt in prompts]


class KnobReader:
    """Reads one body. `holder` is the object that holds the knobs, if not the body itself."""

    def __init__(self, dialect: Dialect, body: Body, holder: str | None) -> None:
        self._dialect = dialect
        self._body = body
        self._values: Json = {}
        self._spelling: dict[str, str] = {}
        self._faults: list[Fault] = []
        self._unknown: list[str] = []
        # A field that is read along with another, such as top_logprobs, leads to that one.
        self._leaders = {other: name for name, row in dialect.fields.items() for other in row.along}
        self._fields = self._unnested(holder) if holder else body.take_unread()

    def read(self) -> ParsedKnobs:
        dialect, fields = self._dialect, self._fields
        zeros = [key for key in dialect.zero_evaluates if type(fields.get(key)) in (int, float) and fields[key] == 0]
        for key in dict.fromkeys(self._leaders.get(key, key) for key in fields if key not in zeros):
            self._read_field(key)
        self._judge_unknown()
        knobs = self._checked_knobs()
        if zeros and knobs.max_output_tokens:
            raise KnobError([Fault(zeros[0], 0, f"contradicts {knobs.spelling('max_output_tokens')}; give only one")])
        parsed = dialect.settle(ParsedKnobs(knobs, dialect.defaults, tuple(self._body.warnings), bool(zeros)), fields)
        self._body.warnings = list(parsed.warnings)
        return parsed

    def _unnested(self, holder: str) -> Json:
        unread = self._body.take_unread()
        inner = unread.pop(holder, {})
        if not isinstance(inner, Mapping):
            raise bad_field(holder, inner, "must be an object")
        fields = {}
        for path, value in unread.items():
            key = path.removeprefix(f"{holder}.")
            if key == path and key not in self._dialect.outer and self._is_knob(key):
                self._faults.append(Fault(key, value, f"belongs in {holder}"))
            else:
                fields[key] = value
        return fields | {str(key): value for key, value in inner.items() if value is not None}

    def _is_knob(self, key: str) -> bool:
        dialect = self._dialect
        if key in dialect.fields:
            return True
        return key not in dialect.harmless and key not in dialect.unsupported and parse_key(key) is not None

    def _read_field(self, key: str) -> None:
        dialect = self._dialect
        if key in dialect.fields:
            self._read_row(key, "", dialect.fields[key])
        elif key in dialect.unsupported:
            why, off = dialect.unsupported[key]
            if self._fields[key] not in off:
                self._faults.append(Fault(key, self._fields[key], f"is not supported: {why}"))
        elif key in dialect.harmless:
            return
        elif len(self._unknown) > MOST_NAMED or (parsed := parse_key(key)) is None:
            self._unknown.append(key)
        elif (row := dialect.fields.get(key.removeprefix(f"{parsed.stage}_"))) and not row.along:
            self._read_row(key, parsed.stage, row)
        else:
            self._set(key, self._fields[key], key)

    def _read_row(self, key: str, stage: str, row: Field) -> None:
        assert row.read is not None
        names = (key, *row.along)
        present = [name for name in names if name in self._fields]
        try:
            meaning = row.read(*map(self._fields.get, names))
        except KnobError as error:
            self._faults += error.faults
            return
        except ValueError as error:
            self._faults.append(Fault(present[0], self._fields[present[0]], str(error)))
            return
        if is_typeddict(row.type):
            self._body.check(self._fields[key], row.type, key)
            unknown = self._body.take_unread()
            self._fields.update(unknown)
            self._unknown += unknown
        if not isinstance(meaning, Several):
            # Under one of its own aliases, a knob keeps that alias's precedence.
            meaning = {row.name if row.is_core_spelling else row.knob: meaning}
        for knob, value in meaning.items():
            self._set(join_key(stage, knob), value, present[-1])

    def _set(self, key: str, value: object, spelt: str) -> None:
        held = self._values.get(key)
        if held is None:
            self._values[key] = value
            self._spelling[key] = spelt
        elif key.endswith("banned_tokens") and isinstance(held, list) and isinstance(value, list):
            self._values[key] = held + value  # A bias can ban too, and bans add up.
            if spelt == key:  # Named outright, they replace a server's.
                self._spelling[key] = spelt
        elif value is not None and value != held:
            self._faults.append(Fault(spelt, self._fields[spelt], f"contradicts {self._spelling[key]}; give only one"))

    def _judge_unknown(self) -> None:
        dialect, keys = self._dialect, self._unknown
        if len(keys) > MOST_NAMED:
            rule = f"is one of more than {MOST_NAMED} unknown fields"
            self._faults.append(Fault(keys[0], self._fields[keys[0]], rule))
            return
        for key in keys:
            known = {*self._body.known_names, *dialect.fields, *dialect.harmless, *dialect.unsupported, *self._leaders}
            if likely := likely_knob(key, known - {key}):
                self._faults.append(unknown_knob(key, self._fields[key], likely))
            self._body.warnings.append(ignored(key))

    def _checked_knobs(self) -> Knobs:
        try:
            knobs = Knobs.spelt(self._values, self._spelling)
        except KnobError as error:  # A fault quotes the value as the body had it.
            self._faults += [replace(fault, value=self._fields.get(fault.key, fault.value)) for fault in error.faults]
        if self._faults:
            raise KnobError(self._faults)
        return knobs
