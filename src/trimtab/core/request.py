"""A request, in the one form that every dialect and front end produces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from trimtab.core.adapters import Adapter
from trimtab.core.callers import Caller
from trimtab.core.pictures import Picture
from trimtab.knobs import Knobs
from trimtab.text.infill.prompt import Infill
from trimtab.text.messages import Message
from trimtab.text.tools import Toolset


@dataclass(frozen=True)
class Chat:
    """`messages` have been through `checked_messages`. `variables` go to the chat template."""

    messages: Sequence[Message]
    tools: Toolset | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final: bool = False  # Write more of the last message, and not a new turn.
    pictures: Sequence[Picture] = ()  # The messages hold their marks.


@dataclass(frozen=True)
class Illustrated:
    """Raw text that holds the marks of pictures."""

    text: str
    pictures: Sequence[Picture]


# Text is raw: control tokens' names in it are parsed, and a BOS is added. Token ids are taken as they are.
Prompt: TypeAlias = str | Sequence[int] | Chat | Infill | Illustrated


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    knobs: Knobs = field(default_factory=Knobs)
    defaults: Knobs = field(default_factory=Knobs)  # The dialect's, which rank below the server's and the model's.
    echo: bool = False  # Report the prompt's tokens, with log probabilities if `logprobs` is set.
    evaluate_only: bool = False  # Generate nothing: score the prompt, or warm the cache.
    reuse_cache: bool = True
    min_indent: int = 0  # End at a later line that is indented less.
    time_limit: float | None = None  # End at the first newline that comes this many seconds after the first token.
    warnings: tuple[str, ...] = ()
    prediction: str = ""  # Text that the reply is expected to repeat in large part. It changes only the speed.
    caller: Caller = field(default_factory=Caller)
    adapter: Adapter | None = None

    @property
    def pictures(self) -> Sequence[Picture]:
        return self.prompt.pictures if isinstance(self.prompt, Chat | Illustrated) else ()

    @property
    def all_warnings(self) -> tuple[str, ...]:
        """Its own, and those of its knobs."""
        return (*self.warnings, *self.knobs.warnings)
