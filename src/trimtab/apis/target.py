"""`Target`: what one route of an API can be told, as a table. `writing` and the compatibility page both read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from trimtab.apis.dialect import Sets
from trimtab.constraints.gbnf import is_gbnf
from trimtab.knobs import Knobs
from trimtab.knobs.frozen import thaw

Kind: TypeAlias = Literal["approximate", "impossible"]
NULL = object()  # Written as null, where None leaves the field out.


class Loss(NamedTuple):
    """A knob, or another part of a request, that will not mean the same. An impossible one is not sent."""

    knob: str
    kind: Kind
    why: str

    def __str__(self) -> str:
        return f"{self.knob} {'is approximated' if self.kind == 'approximate' else 'cannot be done'}: {self.why}"


class Caveat(NamedTuple):
    """`applies` gets all the knobs; or for a part of the prompt, that part. By default, wherever the knob is on."""

    kind: Kind
    why: str  # Follows the API's name, as in "TGI takes 4 at most".
    applies: Callable[[Any], object] | None = None


def approximate(why: str, applies: Callable[[Any], object] | None = None) -> Caveat:
    return Caveat("approximate", why, applies)


def impossible(why: str, applies: Callable[[Any], object] | None = None) -> Caveat:
    return Caveat("impossible", why, applies)


class Sent:
    """The field that carries a knob. `write` returns its value, None to leave it out, or `Sets` of several fields.

    A knob at its default is sent only if `always`, which is for where the API or its model might assume another.
    A name with a dot is a nested field. One that starts with a dot is outside the object that holds the knobs.
    """

    def __init__(self, name: str, *caveats: Caveat, write: Callable[[Any], Any] = thaw, always: bool = False) -> None:
        self.name, self.caveats, self.write, self.always = name, caveats, write, always


def same(*names: str, always: bool = False) -> dict[str, Sent]:
    """Knobs that the API has under their own names."""
    return {name: Sent(name, always=always) for name in names}


@dataclass(frozen=True, eq=False)
class Target:
    title: str
    path: str | None  # None for a library.
    parts: Mapping[str, Sent]  # By the names in `prompts.parts_of`.
    knobs: Mapping[str, Sent]
    order: Sequence[str] | Callable[[Knobs], Sequence[str]]  # Its steps, as it runs them.
    fixed: Mapping[str, object] = field(default_factory=dict)  # Knobs that it holds at other than their defaults.
    knobs_in: str | None = None
    more: Callable[[Knobs], Mapping[str, Any]] = lambda knobs: {}  # Fields that depend on several knobs.
    has_stages: bool = False
    stream_path: str | None = None  # Where the route, and not a field, asks for a stream.


def at_most(knob: str, most: float) -> Caveat:
    """For a number, or the length of a list."""

    def exceeds(knobs: Knobs) -> bool:
        value = getattr(knobs, knob)
        return bool((len(value) if isinstance(value, tuple) else value or 0) > most)

    return impossible(f"takes {most} at most", exceeds)


def default_length(tokens: int) -> Caveat:
    return approximate(f"stops at {tokens} tokens unless given a limit", lambda knobs: not knobs.max_output_tokens)


def unsigned(seed: int) -> int:
    return seed % 2**64


def any_of(choices: Sequence[str]) -> str:
    """A regular expression for exactly these texts. Only what is special in every flavour is escaped."""
    escapes = {ord(sign): f"\\{sign}" for sign in r"\.^$*+?()[]{}|"}
    return f"({'|'.join(choice.translate(escapes) for choice in choices)})"


UNSENT = Sent("", write=lambda _: None)  # It needs no field, and is no loss.
GBNF_ONLY = impossible("reads GBNF, and not Lark", lambda knobs: knobs.grammar and not is_gbnf(knobs.grammar))
STOPS_EARLY = approximate("lets a stop string end the text sooner", lambda k: k.stop and k.min_output_tokens)
ONE_GREEDY_CHOICE = impossible("gives one choice when greedy", lambda knobs: knobs.n > 1 and not knobs.temperature)
TEMPERATURE_IF_SAMPLING = Sent(
    "temperature", write=lambda value: Sets(do_sample=value > 0, temperature=value or None), always=True
)
