"""The kinds of value that a knob can hold. Each rule checks a value, and can say itself in words and as a schema.

The checks are plain functions: a validation library would take most of the time of `import trimtab`.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any, Generic, TypeVar

from trimtab.errors import brief
from trimtab.knobs.frozen import FrozenDict, freeze, thaw
from trimtab.knobs.steps import check_step_names

T = TypeVar("T")
INT64_MAX = 2**63 - 1
_LARGEST = sys.float_info.max
_DEEPEST_SCHEMA = 100  # Several times any real schema, and shallow enough to hash, copy and pickle.
_ID_TEXT = re.compile("[0-9]{1,18}")
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?$"


@dataclass(frozen=True)
class Rule(Generic[T]):
    """`text` finishes the sentence "it must be …".

    `read` takes plain data and returns it frozen. It raises ValueError, with a reason if `text` is not enough.
    """

    text: str
    schema: Mapping[str, Any]
    read: Callable[[Any], T]

    def check(self, value: object) -> T:
        """Return the value in its frozen form, or raise ValueError with the rule."""
        try:
            return self.read(thaw(value))
        except RecursionError:
            reason = "it is nested too deeply"
        except ValueError as error:
            reason = str(error)
        raise ValueError(f"must be {self.text}" + (f" ({reason})" if reason else ""))


def _require(holds: bool, reason: str = "") -> None:
    if not holds:
        raise ValueError(reason)


def _bounds(kind: str, ge: float | None, gt: float | None, le: float | None) -> dict[str, Any]:
    bounds = {"minimum": ge, "exclusiveMinimum": gt, "maximum": le}
    return {"type": kind} | {name: bound for name, bound in bounds.items() if bound is not None}


def number(*, ge: float | None = None, gt: float | None = None, le: float | None = None) -> Rule[float]:
    low = -_LARGEST if ge is None else ge
    high = _LARGEST if le is None else le

    def read(value: Any) -> float:
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(low <= value <= high and (gt is None or value > gt))  # NaN fails every comparison.
        return float(value) + 0.0  # The sum turns -0.0 into 0.0.

    if le is not None and (ge is not None or gt is not None):
        text = f"a number in [{ge}, {le}]" if gt is None else f"a number in ({gt}, {le}]"
    else:
        limits = [f"a number {sign} {bound}" for sign, bound in (("≥", ge), (">", gt), ("≤", le)) if bound is not None]
        text = limits[0] if limits else "a finite number"
    return Rule(text, _bounds("number", ge, gt, le), read)


def integer(*, ge: int, le: int | None = None, text: str = "") -> Rule[int]:
    def read(value: Any) -> int:
        _require(isinstance(value, int) and not isinstance(value, bool) and ge <= value and (le is None or value <= le))
        _require(value <= _LARGEST, "it is too large")
        return int(value)

    text = text or (f"an integer ≥ {ge}" if le is None else f"an integer from {ge} to {le}")
    return Rule(text, _bounds("integer", ge, None, le), read)


def one_of(*words: str) -> Rule[str]:
    def read(value: Any) -> str:
        _require(value in words)
        return words[words.index(value)]

    return Rule(" or ".join(f'"{word}"' for word in words), {"type": "string", "enum": words}, read)


def _list_of(item: Rule[T], text: str, *, least: int = 0) -> Rule[tuple[T, ...]]:
    def read(values: Any) -> tuple[T, ...]:
        _require(isinstance(values, list) and len(values) >= least)
        return tuple(_part(item, value) for value in values)

    return Rule(text, {"type": "array", "items": item.schema} | ({"minItems": least} if least else {}), read)


def _part(rule: Rule[T], value: object) -> T:
    """Read one part of a collection, and name it if it is wrong: the whole may be too long to print."""
    try:
        return rule.read(value)
    except ValueError as error:
        raise ValueError(str(error) or f"{brief(value)} is not {rule.text}") from None


def _flag(value: Any) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def _any_text(value: Any) -> str:
    _require(isinstance(value, str))
    try:
        return str.encode(value).decode()  # A plain str, even from an enum.
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None


def _text(value: Any) -> str:
    _require(value != "")
    return _any_text(value)


def _date(value: Any) -> str:
    text = _any_text(value.isoformat() if isinstance(value, date) else value)  # TOML and YAML have dates.
    _require(re.fullmatch(_ISO_DATE, text) is not None)
    datetime.fromisoformat(text)  # It says which part is out of range.
    return text


def _biases(given: Any) -> Mapping[int, float]:
    _require(isinstance(given, dict))
    # JSON can only write an id as a string.
    ids = (int(key) if isinstance(key, str) and _ID_TEXT.fullmatch(key) else key for key in given)
    biases = FrozenDict((_part(_ID, id_), _part(_FINITE, bias)) for id_, bias in zip(ids, given.values(), strict=True))
    _require(len(biases) == len(given), "an id appears twice")
    return biases


def _schema(schema: Any) -> Mapping[str, Any]:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        schema = json.loads(schema)
    _require(isinstance(schema, dict))
    try:
        text = _any_text(json.dumps(schema, allow_nan=False, ensure_ascii=False))
    except TypeError as error:
        raise ValueError(error) from None
    frozen: Mapping[str, Any] = freeze(json.loads(text), _DEEPEST_SCHEMA)
    return frozen


FLAG = Rule("true or false", {"type": "boolean"}, _flag)
SEED = integer(ge=-INT64_MAX - 1, le=INT64_MAX, text="a signed 64-bit integer")
TEXT = Rule("a string that is not empty", {"type": "string", "minLength": 1}, _text)
DATE = Rule("a date such as 2025-01-31, or 2025-01-31T14:30:00", {"type": "string", "pattern": _ISO_DATE}, _date)
_ANY_TEXT = Rule("a string", {"type": "string"}, _any_text)
_ID = integer(ge=0, text="a token id")
_FINITE = number()
_TEXT_LIST = _list_of(TEXT, "a list of strings")
_NAMES = _list_of(_ANY_TEXT, "a list of names")

TEXTS = Rule(
    "a string or a list of strings, none empty",
    {"anyOf": [_TEXT_LIST.schema, TEXT.schema]},
    lambda value: (_text(value),) if isinstance(value, str) else _TEXT_LIST.read(value),
)
CHOICES = _list_of(_ANY_TEXT, "a list of one or more strings", least=1)
TOKEN_IDS = _list_of(_ID, "a list of token ids")
SOME_TOKEN_IDS = _list_of(_ID, "a list of one or more token ids", least=1)
BIASES = Rule(
    "a map from token ids to finite numbers", {"type": "object", "additionalProperties": _FINITE.schema}, _biases
)
STEP_NAMES = Rule(
    "a list of step names, each at most once", _NAMES.schema, lambda value: check_step_names(_NAMES.read(value))
)
_BREAKER: Rule[str | tuple[int, ...]] = Rule(
    "a breaker",
    {"anyOf": [TEXT.schema, SOME_TOKEN_IDS.schema]},
    lambda value: _text(value) if isinstance(value, str) else SOME_TOKEN_IDS.read(value),
)
BREAKERS = _list_of(_BREAKER, "a list of strings or of token id lists, none empty")
SCHEMA = Rule(
    "a JSON Schema object, its text, or a pydantic model", {"type": "object", "additionalProperties": True}, _schema
)
