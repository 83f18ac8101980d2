"""The rows of a dialect's table: a field and its knob, or a field that cannot be honoured."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from trimtab.knobs.frozen import thaw
from trimtab.knobs.names import SPELLINGS

LossKind: TypeAlias = Literal["approximate", "impossible"]
NULL = object()  # Written as null, where None leaves the field out.


class Several(dict[str, Any]):
    """Values by name, where one field stands for several knobs, or one knob for several fields."""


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

    `read` gets the field's value and then its `companions`'. It returns the knob's value, None for unset, or
    `Several` knobs, and raises ValueError with the API's rule. What it returns still goes through the knob's own check.
    `write` gets the knob's value. It returns the field's, None to leave it out, or `Several` fields.
    A row that goes only one way has None for the other.
    """

    name: str
    knob: str = ""  # By default, the knob of the same name.
    _: KW_ONLY
    read: Callable[..., Any] | None = as_is
    write: Callable[[Any], Any] | None = thaw
    companions: tuple[str, ...] = ()
    type: Any = None  # The field's type, where it is not the knob's.
    caveats: Sequence[Caveat] = ()
    always: bool = False  # Written even at its default, since the API or its model might assume another.

    def __post_init__(self) -> None:
        object.__setattr__(self, "knob", self.knob or self.name)

    @property
    def is_core_spelling(self) -> bool:
        """Whether `Knobs` itself knows the knob by this name."""
        return self.name in SPELLINGS and SPELLINGS[self.name][0] == self.knob


def same(*names: str, always: bool = False) -> list[Field]:
    """Knobs that the API has under their own names."""
    return [Field(name, always=always) for name in names]


def alias(name: str, knob: str = "", read: Callable[..., Any] = as_is) -> Field:
    """A field that is read, and never written."""
    return Field(name, knob, read=read, write=None)


def only_read(rows: Iterable[Field]) -> list[Field]:
    return [replace(row, write=None) for row in rows]


def implied(knob: str, *caveats: Caveat) -> Field:
    """What the API has no field for, and needs none."""
    return Field("", knob, read=None, write=lambda _: None, caveats=caveats)


class Unsupported(NamedTuple):
    """A field that Trimtab knows and cannot honour, and the values with which it asks for nothing.

    An `optional` one is an extra that the reply can do without, so it gets a warning and not a refusal.
    """

    why: str
    off: tuple[object, ...] = ()
    optional: bool = False
