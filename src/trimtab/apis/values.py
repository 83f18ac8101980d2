"""Ways of spelling a value that several APIs share, as `Field.read` functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trimtab.apis.dialect import Field, Sets, Unsupported
from trimtab.apis.schemas import COUNT, FLAG, any_of
from trimtab.errors import Fault, KnobError

ANY_OBJECT = {"type": "object"}
ONE_CHOICE = Unsupported("this API's reply holds one choice", (1,))
NO_BEAMS = "there is no beam search"
NO_WATERMARK = Unsupported("text is never watermarked", (False,))
NO_ADAPTERS = Unsupported("merge the adapter into the model, and serve that", ([],))
ONLY_TEXT = Unsupported("only text is read and written", ([], ""))
BEST_OF = Unsupported("ask for several choices with logprobs, and pick one", (1,))


def meaning(sentinel: int, instead: object) -> Callable[[Any], Any]:
    """For an API in which one integer, such as -1, stands for something else."""
    return lambda value: instead if type(value) is int and value == sentinel else value


def signed_seed(value: Any) -> Any:
    """A 64-bit seed. An unsigned one becomes the signed one with the same bits, which is how replies report it."""
    if type(value) is not int or not -(2**63) <= value < 2**64:
        raise ValueError("must be a 64-bit integer")
    return value - 2**64 if value >= 2**63 else value


def unsigned_seed(value: Any) -> Any:
    if type(value) is not int or not 0 <= value < 2**64:
        raise ValueError("must be an unsigned 64-bit integer")
    return signed_seed(value)


def unless_empty(value: Any) -> Any:
    """An empty list of stops leaves the model's own in place, and an empty grammar is none."""
    return None if value in ("", []) else value


def switched_logprobs(switch: str, count: str) -> Field:
    """Log probabilities that one field turns on, with as many alternatives as another says."""

    def read(wanted: Any, alternatives: Any) -> Any:
        if wanted is True:
            return 0 if alternatives is None else alternatives
        if type(wanted) not in (int, bool, type(None)):
            raise ValueError("must be true or false")
        if alternatives and alternatives != wanted:
            raise KnobError([Fault(count, alternatives, f"needs {switch} to be true")])
        return None if wanted is False else wanted  # An integer is the core knob.

    return Field("logprobs", read, (count,), any_of(FLAG, COUNT))


def typed_constraint(grammar: Any) -> Sets:
    """TGI's form, which huggingface_hub sends as a chat's `response_format` too."""
    if not isinstance(grammar, dict) or grammar.keys() != {"type", "value"} or grammar["value"] is None:
        raise ValueError("must be an object with just a type and a value")
    kind, value = grammar["type"], grammar["value"]
    if kind == "json_schema":
        if not isinstance(value, dict) or value.get("schema") is None:
            raise ValueError("must hold the schema, in value.schema")
        return Sets(json_schema=value["schema"])
    if kind not in ("json", "json_object", "regex"):
        raise ValueError('must have the type "json", "json_schema" or "regex"')
    return Sets({"regex" if kind == "regex" else "json_schema": value})


def flag(value: Any) -> bool:
    if type(value) is not bool:
        raise ValueError("must be true or false")
    return value


def _only_checked(value: Any) -> None:
    flag(value)


# Its meaning depends on other fields, which `Dialect.settle` sees.
DO_SAMPLE = Field("temperature", _only_checked, schema=FLAG)
