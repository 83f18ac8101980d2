"""Reading a body's fields into knobs, by a dialect's table. Each field is classified, and then the knobs are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from typing_extensions import is_typeddict

from trimtab.apis import foreign
from trimtab.apis.body import MOST_NAMED, Body, Json, ignored
from trimtab.apis.rows import Field, Several, Unsupported
from trimtab.core.request import Prompt, Request
from trimtab.errors import Fault, KnobError, bad_field, brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.check import unknown_knob
from trimtab.knobs.effect import cannot_matter
from trimtab.knobs.names import join_key, likely_knob, nearest, parse_key

if TYPE_CHECKING:
    from trimtab.apis.dialect import Dialect

_LIMIT = "max_output_tokens"
# Words that end many an honest field, such as `sort_order`, which would otherwise read as a stage's knob.
_COMMON_WORDS = {"choice", "grammar", "logprobs", "n", "order", "regex", "seed", "stop", "temperature", "trace"}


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


class _OwnField(NamedTuple):
    """A field that a row of the dialect reads, for one stage or for all."""

    row: Field
    stage: str = ""


# A "core" field goes to `Knobs` as it stands, and a "foreign" one is another engine's name for a knob.
_Kind: TypeAlias = _OwnField | Unsupported | Literal["core", "foreign", "harmless", "unknown"]


class KnobReader:
    """Reads one body. One that is not `from_client` is a file's, with flat knobs and no other engine's names."""

    def __init__(self, dialect: Dialect, body: Body, *, from_client: bool) -> None:
        self._dialect = dialect
        self._body = body
        self._from_client = from_client
        self._faults: list[Fault] = []
        self._values: Json = {}  # The arguments for `Knobs`,
        self._spelling: dict[str, str] = {}  # and the field that each came from.
        self._fields = body.take_unread()
        if from_client and dialect.knobs_in:
            self._fields = self._flattened(dialect.knobs_in)
        # Length limits of 0, which no knob stands for.
        self._zero_limits = [name for name in dialect.zero_evaluates if _is_zero(self._fields.get(name))]

    def read(self) -> ParsedKnobs:
        knobs = self._make_knobs(self._classify())
        if self._zero_limits and knobs.max_output_tokens:
            raise KnobError([Fault(self._zero_limits[0], 0, f"contradicts {knobs.spelling(_LIMIT)}; give only one")])
        defaults = self._dialect.defaults
        if defaults.max_output_tokens and self._key_set_for(_LIMIT) and not knobs.max_output_tokens:
            defaults = defaults.replace(max_output_tokens=None)  # The body asks for no limit.
        parsed = ParsedKnobs(knobs, defaults, tuple(self._body.warnings), evaluate_only=bool(self._zero_limits))
        parsed = self._dialect.adjust(parsed, self._fields)
        self._body.warnings = list(parsed.warnings)
        return parsed

    def _flattened(self, holder: str) -> Json:
        """The fields in the object that holds an API's knobs, and those beside it."""
        inner = self._fields.pop(holder, {})
        if not isinstance(inner, Mapping):
            raise bad_field(holder, inner, "must be an object")
        fields = {}
        for path, value in self._fields.items():
            name = path.removeprefix(f"{holder}.")
            is_outside = name == path and name not in self._dialect.outer
            if is_outside and _sets_knobs(self._listed_kind(name) or self._core_kind(name)):
                self._faults.append(Fault(name, value, f"belongs in {holder}"))
            else:
                fields[name] = value
        return fields | {str(name): value for name, value in inner.items() if value is not None}

    # The first pass: what each field is.

    def _classify(self) -> dict[str, _Kind]:
        main_fields = self._dialect.main_fields
        kinds: dict[str, _Kind] = {}
        unknown = 0
        for name in dict.fromkeys(main_fields.get(name, name) for name in self._fields):
            if name not in self._zero_limits:
                # Past so many the body is refused, so the slow search for stages' knobs can end.
                kinds[name] = self._listed_kind(name) or ("unknown" if unknown > MOST_NAMED else self._core_kind(name))
                unknown += kinds[name] == "unknown"
        return kinds

    def _listed_kind(self, name: str) -> _Kind | None:
        """By the dialect's tables, and then by those of other engines."""
        dialect = self._dialect
        if name in dialect.fields:
            return _OwnField(dialect.fields[name])
        if name in dialect.unsupported:
            return dialect.unsupported[name]
        if name in dialect.harmless:
            return "harmless"
        if not self._from_client:
            return None
        if name in foreign.FIELDS:
            return "foreign"
        return "harmless" if name in foreign.HARMLESS else foreign.UNSUPPORTED.get(name)

    def _core_kind(self, name: str) -> _Kind:
        """By the names that `Knobs` knows. A stage's knob is read as the dialect reads the plain one."""
        if (key := parse_key(name)) is None:
            return "unknown"
        if not key.stage:
            return "core"
        plain = name.removeprefix(f"{key.stage}_")
        stages = self._body.stages
        if plain in _COMMON_WORDS and stages is not None and not nearest(key.stage, stages):
            return "unknown"
        row = self._dialect.fields.get(plain)
        return _OwnField(row, key.stage) if row and not row.companions else "core"

    # The second pass: the knobs, and all that the caller must hear.

    def _make_knobs(self, kinds: Mapping[str, _Kind]) -> Knobs:
        unknown: Json = {}
        for name, kind in kinds.items():
            if kind == "core":
                self._set(name, self._fields[name], name)
            elif isinstance(kind, _OwnField):
                unknown |= self._read_own(name, kind.row, kind.stage)
            elif isinstance(kind, Unsupported) and self._fields[name] not in kind.off:
                self._report_unsupported(name, kind)
            elif kind == "unknown":
                unknown[name] = self._fields[name]
        for name, kind in kinds.items():
            if kind == "foreign":  # Last, since it yields to the route's own.
                self._read_foreign(name)
        self._report_unknown(unknown)
        return self._checked_knobs()

    def _read_own(self, name: str, row: Field, stage: str) -> Json:
        """Returns the unknown fields inside it."""
        if (values := self._converted(name, row)) is None:
            return {}
        last_given = [each for each in (name, *row.companions) if each in self._fields][-1]
        for knob, value in values.items():
            self._set(join_key(stage, knob), value, last_given)
        if row.type and is_typeddict(row.type):
            self._body.check(self._fields[name], row.type, name)
        return self._body.take_unread()

    def _read_foreign(self, name: str) -> None:
        for knob, value in (self._converted(name, foreign.FIELDS[name]) or {}).items():
            if knob == _LIMIT and self._zero_limits:
                own_name = self._zero_limits[0]
                own_value = 0
            elif key := self._key_set_for(knob):
                own_name = self._spelling[key]
                own_value = self._values[key]
            else:
                self._set(knob, value, name)
                continue
            if value is not None and _normal(knob, value) != _normal(knob, own_value):
                shown = f"{own_name}={brief(self._fields.get(own_name))} wins over {name}={brief(self._fields[name])}"
                self._body.warnings.append(f"{shown}, which is another engine's name for it")

    def _converted(self, name: str, row: Field) -> Json | None:
        """The knobs that a field stands for; or None, if it is at fault."""
        assert row.read is not None
        names = (name, *row.companions)
        try:
            value = row.read(*map(self._fields.get, names))
        except KnobError as error:
            self._faults += error.faults
            return None
        except ValueError as error:
            first_given = next(each for each in names if each in self._fields)
            self._faults.append(Fault(first_given, self._fields[first_given], str(error)))
            return None
        if isinstance(value, Several):
            return value
        # Under one of its own aliases, a knob keeps that alias's precedence.
        return {row.name if row.is_core_spelling else row.knob: value}

    def _set(self, key: str, value: object, name: str) -> None:
        """`key` is the knob's, and `name` the field's."""
        held = self._values.get(key)
        if held is None:
            self._values[key] = value
            self._spelling[key] = name
        elif key.endswith("banned_tokens") and isinstance(held, list) and isinstance(value, list):
            self._values[key] = held + value  # A bias can ban too, and bans add up.
            if name == key:  # Named outright, they replace a server's.
                self._spelling[key] = name
        elif value is not None and value != held:
            self._faults.append(Fault(name, self._fields[name], f"contradicts {self._spelling[key]}; give only one"))

    def _key_set_for(self, knob: str) -> str | None:
        """Of the knob's name and aliases that have been set so far, the one with precedence."""
        return next((key for key in (knob, *KNOBS[knob].aliases) if key in self._values), None)

    def _report_unsupported(self, name: str, feature: Unsupported) -> None:
        if feature.optional:
            self._body.warnings.append(str(Fault(name, self._fields[name], f"was ignored: {feature.why}")))
        else:
            self._faults.append(Fault(name, self._fields[name], f"is not supported: {feature.why}"))

    def _report_unknown(self, unknown: Json) -> None:
        """A near miss is a fault, and any other a warning."""
        dialect = self._dialect
        for name, value in unknown.items():
            if len(unknown) > MOST_NAMED:
                self._faults.append(Fault(name, value, f"is one of more than {MOST_NAMED} unknown fields"))
                return
            known = {*dialect.fields, *dialect.harmless, *dialect.unsupported, *dialect.main_fields}
            if likely := likely_knob(name, (known | self._body.known_names) - {name}):
                self._faults.append(unknown_knob(name, value, likely))
            self._body.warnings.append(ignored(name))

    def _checked_knobs(self) -> Knobs:
        try:
            knobs = Knobs.spelt(self._values, self._spelling)
        except KnobError as error:
            lenient = self._without_idle_zeros(error) if self._from_client else None
            if lenient is None:  # A fault quotes the value as the body had it.
                quoted = [replace(fault, value=self._fields.get(fault.key, fault.value)) for fault in error.faults]
                raise KnobError(self._faults + quoted) from None
            knobs = lenient
        if self._faults:
            raise KnobError(self._faults)
        return knobs

    def _without_idle_zeros(self, error: KnobError) -> Knobs | None:
        """Front ends leave a slider at 0 where it does nothing, as top_p is at temperature 0. None, if one matters."""
        at_fault = {fault.key for fault in error.faults}
        zeros = [key for key, value in self._values.items() if self._spelling[key] in at_fault and _is_zero(value)]
        try:
            knobs = Knobs.spelt({key: value for key, value in self._values.items() if key not in zeros}, self._spelling)
        except KnobError:
            return None
        return knobs if all(cannot_matter(key, knobs) for key in zeros) else None


def _sets_knobs(kind: _Kind) -> bool:
    return isinstance(kind, _OwnField) or kind in ("core", "foreign")


def _is_zero(value: object) -> bool:
    return type(value) in (int, float) and value == 0


def _normal(knob: str, value: object) -> object:
    """So that "a" and ["a"] are the same stops."""
    with suppress(ValueError):
        return KNOBS[knob].check(value)
    return value
