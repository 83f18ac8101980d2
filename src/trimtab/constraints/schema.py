"""Where llguidance would follow a JSON schema only loosely: tighten the schema, or refuse the keyword by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# One fixed layout, that of json.dumps. Whitespace is then bounded, and keys and punctuation are forced tokens.
# A schema's own "x-guidance" cannot loosen what is enforced.
_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": False,
    "lenient": False,
}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_DRAFT_3 = ("divisibleBy", "disallow", "extends")  # llguidance takes these for annotations.
_OUTWARD = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXACT = 2**53  # llguidance holds every number as a float64.

# Its own dates have a year 0, and a 29th of February in every year.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^(?:{_YEAR}-(?:0[013-9]|1|02-[01]|02-2[0-8])|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"


def enforceable(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError. llguidance itself refuses the other keywords that it cannot enforce."""
    return {**_tightened(schema), "x-guidance": _OPTIONS}


def _tightened(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return list(map(_tightened, schema))
    if not isinstance(schema, Mapping):
        return schema
    _check(schema)
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            result[keyword] = _tightened(value)
        elif keyword in _NAME_SCHEMAS and isinstance(value, Mapping):
            result[keyword] = {name: _tightened(inner) for name, inner in value.items()}
        elif keyword in _OUTWARD and type(value) in (int, float) and abs(value) > _EXACT:
            if value * _OUTWARD[keyword] < 0:
                raise ValueError(f"{keyword} allows only numbers past 2^53")
            result[keyword] = _OUTWARD[keyword] * _EXACT
        elif keyword == "uniqueItems" and value is False:
            del result[keyword]
    if result.get("format") in ("date", "date-time") and isinstance(others := result.get("allOf", []), list):
        result["allOf"] = [*others, {"pattern": _REAL_DATE}]
    return result


def _check(schema: Mapping[str, Any]) -> None:
    for keyword in _DRAFT_3:
        if keyword in schema:
            raise ValueError(f"the keyword {keyword} is not supported")
    for keyword in ("const", "enum"):
        if _holds_inexact_integer(schema.get(keyword)):
            raise ValueError(f"{keyword} holds an integer past 2^53")
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(required) if isinstance(required, list | tuple) else 0
    is_open = schema.get("additionalProperties") is not False or "patternProperties" in schema
    if type(least) is int and least > named + 1 and is_open:
        raise ValueError("minProperties may exceed the required keys by only one, since a key could be repeated")


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, Mapping) else value))
    return type(value) is int and abs(value) > _EXACT
