"""`ChatFormat`: the one description of a family's replies, from which the parser and the grammar both work.

docs/formats.md describes each field.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trimtab.knobs.names import ANSWER, REASONING

PLACEHOLDER = re.compile(r"(\{(?:name|id|index|arguments|key|value)\})")
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]{2,}\]")  # How control tokens are spelt.
ATOM = re.compile(rf"{PLACEHOLDER.pattern[1:-1]}|{MARKER.pattern}|\w+|.", re.DOTALL)  # No blank may split one.
_JSON_WRAPPER = re.compile(r'([^{]*)\{\s*"')
_Text = Annotated[str, Field(pattern=r"\S")]


class _Description(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class ReasoningFormat(_Description):
    open: _Text
    close: _Text
    before_close: str = ""  # Blanks that the model leaves there, and so must find there when its reasoning is cut off.
    always: bool = False  # The model is made to reason, as when the user names the markers.

    def stage_after(self, prompt: str) -> str | None:
        """The stage that a rendered prompt leaves the model in, or None if the model decides."""
        ending = prompt.rstrip()
        if ending.endswith(self.open.strip()):
            return REASONING
        return ANSWER if ending.endswith(self.close.strip()) and MARKER.fullmatch(self.close.strip()) else None


class ArgumentLayout(NamedTuple):
    before_key: str
    before_value: str
    after_value: str

    @classmethod
    def of(cls, argument: str) -> ArgumentLayout:
        before_key, _, rest = argument.partition("{key}")
        before_value, _, after_value = rest.partition("{value}")
        return cls(before_key, before_value, after_value)


class CallFormat(_Description):
    """A reply's calls are written `open call (separator call)* close`."""

    open: str = ""
    call: str
    separator: str | None = None  # None where a reply holds one call.
    close: str = ""
    opener: str = ""  # The start of `open` and `call`, as far as it takes to be sure that a call follows.
    argument: str | None = None  # One argument. None where the arguments are a JSON object.
    string_argument: str | None = None  # Where a string is marked otherwise than other values.
    argument_separator: str = ""
    quote: str | None = None  # What encloses a string. None where strings are bare.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.call.count("{arguments}") != 1 or "{name}" not in self.head:
            raise ValueError("call must hold {name}, and after it {arguments} exactly once")
        if not (self.open + self.head).lstrip().startswith(self.opener) or PLACEHOLDER.search(self.opener):
            raise ValueError("opener must be the start of open and call, without a placeholder")
        for argument in filter(None, (self.argument, self.string_argument)):
            if PLACEHOLDER.findall(argument) != ["{key}", "{value}"]:
                raise ValueError("an argument must hold {key} and then {value}, each once")
            layout = ArgumentLayout.of(argument)
            if not layout.before_value.strip() or not self.tail.strip():
                raise ValueError("something must follow {key}, and something must follow {arguments}")
            if not self.quote and not layout.after_value.strip():
                raise ValueError("without a quote, something must follow {value}")
        return self

    @cached_property
    def head(self) -> str:
        return self.call.partition("{arguments}")[0]

    @cached_property
    def tail(self) -> str:
        return self.call.partition("{arguments}")[2]

    @cached_property
    def before_wrapper(self) -> str | None:
        """Where a call is one JSON object that holds the name and the arguments: the text before that object."""
        found = _JSON_WRAPPER.match(self.head)
        return found[1] if found and self.argument is None else None

    @cached_property
    def starts_reply(self) -> bool:
        """Whether it looks so much like ordinary text that it counts only at the start of the answer."""
        start = (self.open + self.head).lstrip()
        return not self.opener and start[0] in "{[" and not MARKER.match(start)

    @cached_property
    def after_argument(self) -> tuple[str, ...]:
        """Each text that may follow an argument: the start of another, or the end of the call."""
        layouts = map(ArgumentLayout.of, filter(None, (self.argument, self.string_argument)))
        return (*(self.argument_separator + layout.before_key for layout in layouts), self.tail)

    @property
    def texts(self) -> list[str]:
        optional = (self.separator, self.argument, self.string_argument, self.quote)
        return [self.open, self.call, self.close, self.argument_separator, *filter(None, optional)]

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls from a chat's history, as the model would have written them."""
        written = []
        for index, call in enumerate(calls):
            function = call["function"]
            arguments = self._write_arguments(function["arguments"])
            written.append(_fill(self.call, name=function["name"], id=call["id"], index=index, arguments=arguments))
        separator = "\n" if self.separator is None else self.separator
        return self.open + separator.join(written) + self.close

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.argument is None:
            return json.dumps(arguments, ensure_ascii=False)
        written = []
        for key, value in arguments.items():
            if isinstance(value, str) and self.quote not in ('"', "'"):
                quote = self.quote or ""
                written.append(_fill(self.string_argument or self.argument, key=key, value=quote + value + quote))
            else:
                written.append(_fill(self.argument, key=key, value=json.dumps(value, ensure_ascii=False)))
        return self.argument_separator.join(written)


class ChatFormat(_Description):
    """`format` is the version of this shape, for files that users keep."""

    format: Literal[1] = 1
    reasoning: ReasoningFormat | None = None
    calls: tuple[CallFormat, ...] = ()  # A required call is written in the first.
    answer: str = ""  # What the model writes before its answer.
    markup: tuple[_Text, ...] = ()  # Other text that is no part of the answer.

    @cached_property
    def all_markup(self) -> tuple[str, ...]:
        return (self.answer, *self.markup) if self.answer.strip() else self.markup

    @property
    def markers(self) -> tuple[str, ...]:
        """All the fixed text that it speaks of, but that of calls."""
        reasoning = (self.reasoning.open, self.reasoning.close) if self.reasoning else ()
        return (*reasoning, *self.all_markup)


def _fill(layout: str, **values: object) -> str:
    return PLACEHOLDER.sub(lambda found: str(values.get(found[0][1:-1], "")), layout)
