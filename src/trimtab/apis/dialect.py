"""`Dialect`: how one route of an API spells the knobs, as one table that is read in both directions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from trimtab.apis.body import Body, Json
from trimtab.apis.reading import KnobReader, ParsedKnobs
from trimtab.knobs import Knobs
from trimtab.knobs.frozen import thaw
from trimtab.knobs.names import SPELLINGS
from trimtab.knobs.steps import DEFAULT_ORDER

LossKind: TypeAlias = Literal["approximate", "impossible"]
NULL = object()  # Written as null, where None leaves the field out.


class Caveat(NamedTuple):
    """`applies` gets all the knobs; or for a part of the prompt, that part. By default, wherever the knob is on."""

    kind: LossKind
    why: str  # Follows the API's name, as in "TGI takes 4 at most".
    applies: Callable[[Any], object] | None = None


def approximate(why: str, applies: Callable[[Any], object] | None = None) -> Caveat:
    return Caveat("approximate", why, applies)


def impossible(why: str, applies: Callable[[Any], object] | None = None) -> Caveat:
    return Caveat("impossible", why, applies)


def as_is(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Field:
    """One row of a dialect: a field of the API, by its dotted path, and the knob that it carries.

    `read` gets the field's value and then those of `along`. It returns the knob's value, None for unset, or `Several`
    knobs, and raises ValueError with the API's rule. What it returns still goes through the knob's own check.
    `write` gets the knob's value. It returns the field's, None to leave it out, or `Several` fields.
    A row that goes only one way has None for the other.
    """

    name: str
    knob: str = ""  # By default, the knob of the same name.
    _: KW_ONLY
    read: Callable[..., Any] | None = as_is
    write: Callable[[Any], Any] | None = thaw
    along: tuple[str, ...] = ()
    type: Any = None  # The field's type, where it is not the knob's.
    caveats: Sequence[Caveat] = ()
    always: bool = False  # Written even at its default, since the API or its model might assume another.

    def __post_init__(self) -> None:
        object.__setattr__(self, "knob", self.knob or self.name)

    @property
    def is_core_spelling(self) -> bool:
        """Whether `Knobs` itself knows the knob by this name."""
        return self.name in SPELLINGS and SPELLINGS[self.name][0] == self.knob


def same(*names: str, always: bool = False, caveats: Sequence[Caveat] = ()) -> list[Field]:
    """Knobs that the API has under their own names."""
    return [Field(name, always=always, caveats=caveats) for name in names]


def alias(name: str, knob: str = "", read: Callable[..., Any] = as_is) -> Field:
    """A field that is read, and never written."""
    return Field(name, knob, read=read, write=None)


def only_read(rows: Iterable[Field]) -> list[Field]:
    return [replace(row, write=None) for row in rows]


def implied(knob: str, *caveats: Caveat) -> Field:
    """What the API has no field for, and needs none."""
    return Field("", knob, read=None, write=lambda _: None, caveats=caveats)


class Unsupported(NamedTuple):
    """A field that Trimtab knows and cannot honour, and the values with which it asks for nothing."""

    why: str
    off: tuple[object, ...] = ()


@dataclass(frozen=True, eq=False)
class Dialect:
    """Beside `rows`, every core knob is read under its own name. A later row replaces an earlier one."""

    name: str
    title: str = ""
    path: str | None = None  # None for a library, or a file.
    _: KW_ONLY
    rows: Sequence[Field] = ()
    defaults: Knobs = field(default_factory=Knobs)
    knobs_in: str | None = None  # The object that holds the knobs, if not the body itself,
    outer: Collection[str] = ()  # and the fields that stay outside it.

    # For reading.
    harmless: Collection[str] = ()  # These cannot affect the text.
    unsupported: Mapping[str, Unsupported] = field(default_factory=dict)
    zero_evaluates: Collection[str] = ()  # Length limits whose 0 asks for the prompt to be evaluated, and no more.
    # What depends on several fields, done once each has passed its own check.
    settle: Callable[[ParsedKnobs, Json], ParsedKnobs] = lambda parsed, fields: parsed

    # For writing.
    prompt_rows: Sequence[Field] = ()  # In the place of a knob, each has a name from `prompts.parts_of`.
    order: Sequence[str] | Callable[[Knobs], Sequence[str]] = DEFAULT_ORDER  # Its steps, as it runs them.
    fixed: Mapping[str, object] = field(default_factory=dict)  # Knobs that it holds at other than their defaults.
    derived: Callable[[Knobs], Json] = lambda knobs: {}  # Fields that depend on several knobs.
    has_stages: bool = False
    stream_path: str | None = None  # Where the route, and not a field, asks for a stream.

    def with_rows(self, *rows: Field, **changes: Any) -> Dialect:
        return replace(self, rows=(*self.rows, *rows), **changes)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The rows that are read otherwise than `Knobs` would read them, by the field's name."""
        by_name = {row.name: row for row in self.rows if row.read}
        return {name: row for name, row in by_name.items() if row.read is not as_is or not row.is_core_spelling}

    @cached_property
    def knobs(self) -> dict[str, Field]:
        """The rows that are written, by the knob's name."""
        return {row.knob: row for row in self.rows if row.write}

    @cached_property
    def parts(self) -> dict[str, Field]:
        return {row.knob: row for row in self.prompt_rows}

    def read(self, body: Body | Mapping[str, Any]) -> ParsedKnobs:
        """The knobs in what a route has left unread, or in a flat mapping. One KnobError lists every fault."""
        if isinstance(body, Body):
            return KnobReader(self, body, self.knobs_in).read()
        return KnobReader(self, Body(body), None).read()
