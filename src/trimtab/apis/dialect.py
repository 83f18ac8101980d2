"""`Dialect`: how one route of an API spells the knobs, as one table that is read in both directions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from trimtab.apis.body import Body, Json
from trimtab.apis.reading import KnobReader, ParsedKnobs
from trimtab.apis.rows import Caveat, Field, Unsupported, as_is
from trimtab.core.messages import ROLES
from trimtab.knobs import Knobs
from trimtab.knobs.steps import DEFAULT_ORDER

_MOST_REMEMBERED = 64  # Sets of knobs,
_LONGEST_REMEMBERED = 4096  # of so many characters each.
_MOST_ITEMS = 64  # Past this, even making the key would be slow.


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
    adjust: Callable[[ParsedKnobs, Json], ParsedKnobs] = lambda parsed, fields: parsed

    # For writing.
    prompt_rows: Sequence[Field] = ()  # In the place of a knob, each has a name from `prompts.parts_of`.
    order: Sequence[str] | Callable[[Knobs], Sequence[str]] = DEFAULT_ORDER  # Its steps, as it runs them.
    fixed: Mapping[str, object] = field(default_factory=dict)  # Knobs that it holds at other than their defaults.
    derived: Callable[[Knobs], Json] = lambda knobs: {}  # Fields that depend on several knobs.
    # Settles what depends on the whole of a written body, and gives each knob or part that this costs.
    complete: Callable[[Json], Iterable[tuple[str, Caveat]]] = lambda body: ()
    has_stages: bool = False
    has_developer_role: bool = False  # If not, such messages are written as the system's.
    picture_roles: Collection[str] = ROLES  # Those whose messages may hold pictures.
    stream_path: str | None = None  # Where the route, and not a field, asks for a stream.

    def with_rows(self, *rows: Field, **changes: Any) -> Dialect:
        return replace(self, rows=(*self.rows, *rows), **changes)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The rows that are read otherwise than `Knobs` would read them, by the field's name."""
        by_name = {row.name: row for row in self.rows if row.read}
        return {name: row for name, row in by_name.items() if row.read is not as_is or not row.is_core_spelling}

    @cached_property
    def main_fields(self) -> dict[str, str]:
        """For each companion, such as top_logprobs, the field whose row reads it."""
        return {companion: name for name, row in self.fields.items() for companion in row.companions}

    @cached_property
    def knobs(self) -> dict[str, Field]:
        """The rows that are written, by the knob's name."""
        return {row.knob: row for row in self.rows if row.write}

    @cached_property
    def parts(self) -> dict[str, Field]:
        return {row.knob: row for row in self.prompt_rows}

    def read(self, body: Body | Mapping[str, Any]) -> ParsedKnobs:
        """The knobs in what a route has left unread, or in a file's flat mapping. One KnobError lists every fault."""
        if not isinstance(body, Body):
            return KnobReader(self, Body(body), from_client=False).read()
        if body.stages is None or body.warnings or not all(map(_is_small, body.unread.values())):
            return KnobReader(self, body, from_client=True).read()
        return self._read_once(body)

    def _read_once(self, body: Body) -> ParsedKnobs:
        """For a server, whose clients tend to send the same knobs each time."""
        key = repr((body.stages, body.unread))
        if parsed := self._recently_read.get(key):
            body.take_unread()
            return parsed
        parsed = KnobReader(self, body, from_client=True).read()
        if len(self._recently_read) >= _MOST_REMEMBERED:
            self._recently_read.clear()
        if len(key) <= _LONGEST_REMEMBERED and not parsed.warnings:
            self._recently_read[key] = parsed
        return parsed

    @cached_property
    def _recently_read(self) -> dict[str, ParsedKnobs]:
        return {}


def _is_small(value: object) -> bool:
    return not isinstance(value, dict | list) or len(value) <= _MOST_ITEMS
