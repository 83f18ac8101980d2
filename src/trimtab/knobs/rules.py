"""The kinds of value that a knob can hold. Each rule checks a value and can say itself in words."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, NoReturn, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, Strict, TypeAdapter, ValidationError

from trimtab.knobs.steps import check_step_names

T = TypeVar("T")
INT64_MAX = 2**63 - 1


class FrozenDict(dict[Any, Any]):
    """A dict that cannot change, so that `Knobs` is frozen all the way down and still turns into JSON."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("knobs are frozen")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def freeze(value: Any) -> Any:
    """A copy of JSON-like data that cannot change."""
    if isinstance(value, dict):
        return FrozenDict({key: freeze(item) for key, item in value.items()})
    return tuple(map(freeze, value)) if isinstance(value, list) else value


def thaw(value: Any) -> Any:
    """Plain lists, dicts and Python numbers, from frozen data, other collections, NumPy values or tensors."""
    if value is None or type(value) in (int, float, str, bool):
        return value
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {thaw(key) if hasattr(key, "tolist") else key: thaw(item) for key, item in value.items()}
    return list(map(thaw, value)) if isinstance(value, list | tuple | set | frozenset | range) else value


@dataclass(frozen=True)
class Rule(Generic[T]):
    """A strict pydantic type, and the words that finish the sentence "it must be …"."""

    annotation: Any
    text: str

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        return TypeAdapter(self.annotation)

    def check(self, value: object) -> T:
        """Return the value in its frozen form, or raise ValueError with the rule."""
        try:
            checked: T = freeze(self._adapter.validate_python(thaw(value), strict=True))
        except RecursionError:
            raise ValueError("is nested too deeply") from None
        except ValidationError as error:
            reasons = (str(entry["ctx"]["error"]) for entry in error.errors() if entry["type"] == "value_error")
            reason = next(reasons, None)
            raise ValueError(f"must be {self.text}" + (f" ({reason})" if reason else "")) from None
        return checked

    def json_schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()


def number(*, ge: float | None = None, gt: float | None = None, le: float | None = None) -> Rule[float]:
    if le is not None and (ge is not None or gt is not None):
        text = f"a number in [{ge}, {le}]" if gt is None else f"a number in ({gt}, {le}]"
    else:
        text = f"a number ≥ {ge}" if ge is not None else f"a number > {gt}" if gt is not None else f"a number ≤ {le}"
    return Rule(Annotated[float, Field(ge=ge, gt=gt, le=le, allow_inf_nan=False)], text)


def integer(*, ge: int, le: int | None = None) -> Rule[int]:
    text = f"an integer ≥ {ge}" if le is None else f"an integer from {ge} to {le}"
    return Rule(Annotated[int, Field(ge=ge, le=le)], text)


def one_of(*words: str) -> Rule[str]:
    return Rule(Literal[words], " or ".join(f'"{word}"' for word in words))


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return text


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _integer_keys(biases: object) -> object:
    """JSON can only write an id as a string."""
    if not isinstance(biases, dict):
        return biases
    ids = {int(k) if isinstance(k, str) and re.fullmatch("[0-9]{1,18}", k) else k: v for k, v in biases.items()}
    if len(ids) < len(biases):
        raise ValueError("an id appears twice")
    return ids


def _schema_object(schema: object) -> object:
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        schema = schema.model_json_schema()
    elif isinstance(schema, str):
        schema = json.loads(schema)
    try:
        _encodable(json.dumps(schema, allow_nan=False, ensure_ascii=False))
    except TypeError as error:
        raise ValueError(error) from None
    return schema


def _list_of(item: Any, *checks: Callable[[Any], Any], least: int = 0) -> Any:
    return Annotated[list[item], Field(min_length=least or None), Strict(), *map(AfterValidator, checks)]


_TokenId = Annotated[int, Field(ge=0)]
_AnyText = Annotated[str, AfterValidator(_encodable)]
_Text = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]

FLAG: Rule[bool] = Rule(bool, "true or false")
SEED: Rule[int] = Rule(Annotated[int, Field(ge=-INT64_MAX - 1, le=INT64_MAX)], "a signed 64-bit integer")
TEXT: Rule[str] = Rule(_Text, "a string that is not empty")
TEXTS: Rule[tuple[str, ...]] = Rule(
    Annotated[list[_Text], BeforeValidator(_listed, json_schema_input_type=list[_Text] | _Text)],
    "a string or a list of strings, none empty",
)
CHOICES: Rule[tuple[str, ...]] = Rule(_list_of(_AnyText, least=1), "a list of one or more strings")
TOKEN_IDS: Rule[tuple[int, ...]] = Rule(_list_of(_TokenId), "a list of token ids")
SOME_TOKEN_IDS: Rule[tuple[int, ...]] = Rule(_list_of(_TokenId, least=1), "a list of one or more token ids")
BIASES: Rule[Mapping[int, float]] = Rule(
    Annotated[dict[_TokenId, Annotated[float, Field(allow_inf_nan=False)]], BeforeValidator(_integer_keys)],
    "a map from token ids to finite numbers",
)
STEP_NAMES: Rule[tuple[str, ...]] = Rule(_list_of(str, check_step_names), "a list of step names, each at most once")
BREAKERS: Rule[tuple[str | tuple[int, ...], ...]] = Rule(
    _list_of(_Text | SOME_TOKEN_IDS.annotation), "a list of strings or of token id lists, none empty"
)
SCHEMA: Rule[Mapping[str, Any]] = Rule(
    Annotated[dict[str, Any], BeforeValidator(_schema_object)], "a JSON Schema object, its text, or a pydantic model"
)
