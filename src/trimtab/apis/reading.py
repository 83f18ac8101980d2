"""Reading a body's fields into knobs, by a dialect's table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from typing_extensions import is_typeddict

from trimtab.apis import foreign
from trimtab.apis.body import MOST_NAMED, Body, Json, ignored
from trimtab.apis.rows import Field, Several, Unsupported
from trimtab.core.request import Prompt, Request
from trimtab.errors import Fault, KnobError, bad_field, brief
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.check import unknown_knob
from trimtab.knobs.effect import SAMPLING_SWITCHES, TUNES, is_idle
from trimtab.knobs.names import Key, join_key, likely_knob, nearest, parse_key
from trimtab.knobs.steps import SWITCHES

if TYPE_CHECKING:
    from trimtab.apis.dialect import Dialect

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


class KnobReader:
    """Reads one body. One that is not `from_client` is a file's, with flat knobs and no other engine's names."""

    def __init__(self, dialect: Dialect, body: Body, *, from_client: bool) -> None:
        self._dialect = dialect
        self._body = body
        self._values: Json = {}
        self._spelling: dict[str, str] = {}
        self._faults: list[Fault] = []
        self._unknown: list[str] = []
        self._from_client = from_client
        self._foreign: list[str] = []
        self._fields = self._unnested(dialect.knobs_in) if from_client and dialect.knobs_in else body.take_unread()

    def read(self) -> ParsedKnobs:
        dialect = self._dialect
        fields = self._fields
        zeros = [key for key in dialect.zero_evaluates if type(fields.get(key)) in (int, float) and fields[key] == 0]
        for key in dict.fromkeys(dialect.leaders.get(key, key) for key in fields if key not in zeros):
            self._read_field(key)
        for key in self._foreign:
            self._read_foreign(key, zeros)
        self._judge_unknown()
        knobs = self._checked_knobs()
        if zeros and knobs.max_output_tokens:
            raise KnobError([Fault(zeros[0], 0, f"contradicts {knobs.spelling('max_output_tokens')}; give only one")])
        defaults = dialect.defaults
        if defaults.max_output_tokens and self._keys_for("max_output_tokens") and not knobs.max_output_tokens:
            defaults = defaults.replace(max_output_tokens=None)  # The body asks for no limit.
        parsed = dialect.settle(ParsedKnobs(knobs, defaults, tuple(self._body.warnings), bool(zeros)), fields)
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
        if key in dialect.fields or key in foreign.FIELDS:
            return True
        return key not in dialect.harmless and key not in dialect.unsupported and self._parse_key(key) is not None

    def _parse_key(self, key: str) -> Key | None:
        parsed = parse_key(key)
        stages = self._body.stages
        if parsed is None or not parsed.stage or stages is None:
            return parsed
        is_lookalike = key.removeprefix(f"{parsed.stage}_") in _COMMON_WORDS and not nearest(parsed.stage, stages)
        return None if is_lookalike else parsed

    def _read_field(self, key: str) -> None:
        dialect = self._dialect
        if key in dialect.fields:
            self._read_row(key, "", dialect.fields[key])
        elif key in dialect.unsupported:
            self._lack(key, dialect.unsupported[key])
        elif key in dialect.harmless or (self._from_client and key in foreign.HARMLESS):
            return
        elif self._from_client and key in foreign.FIELDS:
            self._foreign.append(key)
        elif self._from_client and key in foreign.UNSUPPORTED:
            self._lack(key, foreign.UNSUPPORTED[key])
        elif len(self._unknown) > MOST_NAMED or (parsed := self._parse_key(key)) is None:
            self._unknown.append(key)
        elif (row := dialect.fields.get(key.removeprefix(f"{parsed.stage}_"))) and not row.along:
            self._read_row(key, parsed.stage, row)
        else:
            self._set(key, self._fields[key], key)

    def _lack(self, key: str, feature: Unsupported) -> None:
        value = self._fields[key]
        if value in feature.off:
            return
        if feature.optional:
            self._body.warnings.append(str(Fault(key, value, f"was ignored: {feature.why}")))
        else:
            self._faults.append(Fault(key, value, f"is not supported: {feature.why}"))

    def _read_row(self, key: str, stage: str, row: Field) -> None:
        spelt = [name for name in (key, *row.along) if name in self._fields][-1]
        for knob, value in self._meaning(key, row).items():
            self._set(join_key(stage, knob), value, spelt)

    def _read_foreign(self, key: str, zeros: list[str]) -> None:
        """After the route's own fields, to which it yields."""
        for knob, value in self._meaning(key, foreign.FIELDS[key]).items():
            if knob == "max_output_tokens" and zeros:
                own = zeros[0]
                own_value = 0
            elif keys := self._keys_for(knob):
                own = self._spelling[keys[0]]
                own_value = self._values[keys[0]]
            else:
                self._set(knob, value, key)
                continue
            if value is not None and _normal(knob, value) != _normal(knob, own_value):
                shown = f"{own}={brief(self._fields.get(own))} wins over {key}={brief(self._fields[key])}"
                self._body.warnings.append(f"{shown}, which is another engine's name for it")

    def _keys_for(self, knob: str) -> list[str]:
        """The spellings under which the body has set a knob so far, the one with precedence first."""
        return [key for key in (knob, *KNOBS[knob].aliases) if key in self._values]

    def _meaning(self, key: str, row: Field) -> Json:
        """The knobs that a field stands for; none, if it is at fault."""
        assert row.read is not None
        names = (key, *row.along)
        try:
            meaning = row.read(*map(self._fields.get, names))
        except KnobError as error:
            self._faults += error.faults
            return {}
        except ValueError as error:
            spelt = next(name for name in names if name in self._fields)
            self._faults.append(Fault(spelt, self._fields[spelt], str(error)))
            return {}
        if is_typeddict(row.type):
            self._body.check(self._fields[key], row.type, key)
            unknown = self._body.take_unread()
            self._fields.update(unknown)
            self._unknown += unknown
        if isinstance(meaning, Several):
            return meaning
        # Under one of its own aliases, a knob keeps that alias's precedence.
        return {row.name if row.is_core_spelling else row.knob: meaning}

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
        dialect = self._dialect
        keys = self._unknown
        if len(keys) > MOST_NAMED:
            rule = f"is one of more than {MOST_NAMED} unknown fields"
            self._faults.append(Fault(keys[0], self._fields[keys[0]], rule))
            return
        for key in keys:
            known = {*dialect.fields, *dialect.harmless, *dialect.unsupported, *dialect.leaders}
            if likely := likely_knob(key, (known | self._body.known_names) - {key}):
                self._faults.append(unknown_knob(key, self._fields[key], likely))
            self._body.warnings.append(ignored(key))

    def _checked_knobs(self) -> Knobs:
        try:
            knobs = Knobs.spelt(self._values, self._spelling)
        except KnobError as error:
            lenient = self._without_idle_zeros(error) if self._from_client else None
            if lenient is None:  # A fault quotes the value as the body had it.
                self._faults += [replace(each, value=self._fields.get(each.key, each.value)) for each in error.faults]
            else:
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
        return knobs if all(_cannot_matter(key, knobs) for key in zeros) else None


def _is_zero(value: object) -> bool:
    return type(value) in (int, float) and value == 0


def _cannot_matter(key: str, knobs: Knobs) -> bool:
    """Only by what the body itself says, since a server's defaults may turn on whatever it leaves unset."""
    parsed = parse_key(key)
    assert parsed is not None
    switches = {switch for step in TUNES.get(parsed.knob, ()) for switch in SWITCHES.get(step, ())}
    for stage in (knobs, *map(knobs.for_stage, knobs.stages)):
        is_greedy = stage.temperature == 0 and parsed.knob in SAMPLING_SWITCHES
        is_turned_off = switches <= stage.to_dict().keys() and is_idle(parsed.knob, stage, stage.steps)
        if not is_greedy and not is_turned_off:
            return False
    return True


def _normal(knob: str, value: object) -> object:
    """So that "a" and ["a"] are the same stops."""
    with suppress(ValueError):
        return KNOBS[knob].check(value)
    return value
