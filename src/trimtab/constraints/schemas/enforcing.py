"""Compiling a grammar whose parts hold schemas, and asking less of llguidance for as long as it refuses them."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from llguidance import LLMatcher

from trimtab.constraints.parts import GrammarError, Part, TooComplexError
from trimtab.constraints.schemas.reading import SchemaError, read
from trimtab.constraints.schemas.rewriting import Concession, Rewriter

if TYPE_CHECKING:
    from trimtab.constraints.schemas.checks import Checks
    from trimtab.constraints.schemas.watching import Watchlist

# One fixed layout, that of json.dumps. Whitespace is then bounded, and keys and punctuation are forced tokens.
_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# With \u, a further key could spell a listed one, and so give it a value of any type.
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_MOST_WARNINGS = 5

# By the words of llguidance's refusal.
_CIRCULAR = "circular references"
_NOT_DISJOINT = "not disjoint"
_REMEDIES = {
    "oneOf constraints are not supported": Concession.OVERLAPPING_BRANCHES,
    "min/maxProperties": Concession.PROPERTY_COUNTS,
    "lookarounds not supported": Concession.INNER_ANCHORS,
    _NOT_DISJOINT: Concession.OVERLAPPING_PATTERNS,
    _CIRCULAR: Concession.RECURSIVE_INTERSECTIONS,
}


class Compiled(NamedTuple):
    matcher: LLMatcher
    parts: list[Part]  # As llguidance took them.
    watchlist: Watchlist | None = None
    unenforced: str | None = None  # The place of one of the keywords that are left to the watchlist.
    warnings: tuple[str, ...] = ()


def compile_with_schemas(parts: list[Part], attempt: Callable[[list[Part]], LLMatcher], seconds: int) -> Compiled:
    """`attempt` compiles parts as they are, or raises GrammarError. So does this."""
    deadline = time.thread_time() + 2 * seconds  # Half of it is for the attempts.
    schemas = {index: _Schema(part, deadline) for index, part in enumerate(parts) if "json_schema" in part}
    while True:
        rewritten = [schemas[index].part if index in schemas else part for index, part in enumerate(parts)]
        try:
            matcher = attempt(rewritten)
            break
        except GrammarError as refusal:
            _concede(list(schemas.values()), refusal, attempt)
    unenforced = next(filter(None, (schema.unenforced for schema in schemas.values())), None)
    watchlist = _watchlist(list(schemas.values())) if unenforced else None
    warnings = [warning for schema in schemas.values() for warning in schema.warnings]
    return Compiled(matcher, rewritten, watchlist, unenforced, tuple(warnings[:_MOST_WARNINGS]))


def checks_alone(schema: Mapping[str, Any], tool: str) -> tuple[Checks, list[str]]:
    """For a tool whose grammar takes any object: checks of its whole schema, and warnings. Raises RecursionError."""
    from trimtab.constraints.schemas.checks import Checks

    document = read(schema, math.inf, lenient=True)
    label = _label_of(tool)
    return Checks(document, document.nodes[:1], label), [f"in {label}, {warning}" for warning in document.skipped]


def _concede(schemas: list[_Schema], refusal: GrammarError, attempt: Callable[[list[Part]], LLMatcher]) -> None:
    """Change some schema so that the next attempt may succeed, or else raise an error that names the one at fault."""
    reason = str(refusal)
    for words, concession in _REMEDIES.items():
        if words in reason and _give_up(concession, schemas):
            return
    if len(schemas) > 1 and not isinstance(refusal, TooComplexError):
        schemas = _refused_alone(schemas, attempt)
    may_be_our_doing = [schema for schema in schemas if schema.rewriter.narrowed or "Unsatisfiable" not in reason]
    if _give_up(Concession.REWRITES, may_be_our_doing):
        return
    if (_CIRCULAR in reason or _NOT_DISJOINT in reason) and _give_up(Concession.INTERSECTIONS, schemas):
        return
    if len(schemas) != 1:
        raise refusal
    with schemas[0].named_in_errors():
        if "regex" in reason:
            schemas[0].rewriter.compile_patterns()  # It can say where the pattern is.
        raise SchemaError("", reason)


def _give_up(concession: Concession, schemas: list[_Schema]) -> bool:
    changed = [schema for schema in schemas if schema.concede(concession)]
    return bool(changed)


def _refused_alone(schemas: list[_Schema], attempt: Callable[[list[Part]], LLMatcher]) -> list[_Schema]:
    """The first schema that llguidance refuses, if it refuses any. Each attempt starts a process, so go by halves."""

    def is_refused(some: list[_Schema]) -> bool:
        root = {"lark_grammar": "start: " + " | ".join(f"@{schema.name}" for schema in some)}
        try:
            attempt([root, *(schema.part for schema in some)])
        except GrammarError:
            return True
        return False

    while len(schemas) > 1:
        half = len(schemas) // 2
        schemas = schemas[:half] if is_refused(schemas[:half]) else schemas[half:]
    return schemas if is_refused(schemas) else []


def _watchlist(schemas: list[_Schema]) -> Watchlist:
    from trimtab.constraints.schemas.watching import Watchlist

    checks = {tool: schema.checks(tool) for schema in schemas if schema.unenforced for tool in schema.whole}
    return Watchlist(checks.get(None), {tool: each for tool, each in checks.items() if tool is not None})


def _label_of(tool: str | None) -> str:
    return "" if tool is None else f"the tool {tool}"


class _Schema:
    def __init__(self, part: Part, deadline: float) -> None:
        self.name: str | None = part.get("name")
        self.whole: list[str | None] = part["whole"]
        self._label = _label_of(part["tool"])
        self._by_argument: bool = part["by_argument"]
        self._concessions: set[Concession] = set()
        with self.named_in_errors():
            self._document = read(part["json_schema"], deadline, lenient=part["lenient"])
            self._rewrite()

    def _rewrite(self) -> None:
        self.rewriter = Rewriter(self._document, self._concessions)
        rewritten = self.rewriter.rewritten()
        if self.rewriter.narrowed and Concession.OVERLAPPING_BRANCHES not in self._concessions:
            # llguidance might find two branches disjoint only because they were narrowed.
            self._concessions.add(Concession.OVERLAPPING_BRANCHES)
            self.rewriter = Rewriter(self._document, self._concessions)
            rewritten = self.rewriter.rewritten()
        self.part: Part = {"json_schema": rewritten | {"x-guidance": self._options()}}
        if self._by_argument:
            self.rewriter.leave_combinations()
        if self.name:
            self.part["name"] = self.name

    def _options(self) -> Mapping[str, Any]:
        nodes = self._document.nodes
        has_open_object = any(
            node.get("properties") and node.get("additionalProperties") is not False for node in nodes
        )
        texts = [[node.get("enum"), node.get("required")] for node in nodes]
        needs_escapes = "\\u00" in json.dumps(texts, ensure_ascii=False)
        return _OPTIONS | _NO_UNICODE_ESCAPES if has_open_object and not needs_escapes else _OPTIONS

    def concede(self, concession: Concession) -> bool:
        """Returns whether that made a difference."""
        if concession in self._concessions:
            return False
        before = self.part
        self._concessions.add(concession)
        with self.named_in_errors():
            self._rewrite()
        return self.part != before

    @property
    def warnings(self) -> list[str]:
        warnings = [*self._document.skipped, *self.rewriter.warnings]
        return [self._labelled(warning) for warning in warnings] if self.whole else []

    @property
    def unenforced(self) -> str | None:
        places = (node.place_of(keywords[0]) for node, keywords in self.rewriter.unenforced.items())
        return next(places, None) if self.whole else None

    def checks(self, tool: str | None) -> Checks:
        from trimtab.constraints.schemas.checks import Checks  # Few schemas need the validator, which is slow to load.

        with self.named_in_errors():
            self.rewriter.compile_patterns()
            return Checks(self._document, self.rewriter.unenforced, _label_of(tool))

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (RecursionError, TimeoutError):
            raise GrammarError(self._labelled("it is too complex")) from None
        except ValueError as error:
            raise GrammarError(self._labelled(str(error))) from None

    def _labelled(self, message: str) -> str:
        return f"in {self._label}, {message}" if self._label else message
