"""Compiling a grammar whose parts hold schemas, and asking less of llguidance for as long as it refuses them."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from llguidance import LLMatcher

from trimtab.constraints.parts import GrammarError, Part, TooComplexError
from trimtab.constraints.schemas.checks import Checks
from trimtab.constraints.schemas.keywords import BAD_PATTERN, UNSATISFIABLE, Concession
from trimtab.constraints.schemas.reading import Document, SchemaError, read
from trimtab.constraints.schemas.rewriting import Rewriter
from trimtab.constraints.schemas.watching import Watchlist

Attempt = Callable[[list[Part]], LLMatcher]  # Compiles parts as they are, or raises GrammarError.

# One fixed layout, that of json.dumps. Whitespace is then bounded, and keys and punctuation are forced tokens.
_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# With \u, a further key could spell a listed one, and so give it a value of any type.
_NO_UNICODE_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_MOST_WARNINGS = 5


class Compiled(NamedTuple):
    matcher: LLMatcher
    parts: list[Part]  # As llguidance took them.
    watchlist: Watchlist | None
    unenforced: str | None  # The place of one of the keywords that are left to the watchlist.
    warnings: tuple[str, ...]


def compile_with_schemas(parts: list[Part], attempt: Attempt, seconds: int) -> Compiled:
    """Raises GrammarError."""
    deadline = time.thread_time() + 2 * seconds  # Half of it is for the attempts.
    schemas = {index: _Schema(part, deadline) for index, part in enumerate(parts) if "json_schema" in part}
    while True:
        rewritten = [schemas[index].part if index in schemas else part for index, part in enumerate(parts)]
        try:
            matcher = attempt(rewritten)
            break
        except GrammarError as refusal:
            _concede(list(schemas.values()), refusal, attempt)
    whole = [schema for schema in schemas.values() if schema.whole]
    unenforced = [node.place_of(keyword) for each in whole for node, keyword in each.rewriter.unenforced.items()]
    checks = {tool: each.checks(tool) for each in whole if each.rewriter.unenforced for tool in each.whole}
    by_tool = {tool: each for tool, each in checks.items() if tool is not None}
    watchlist = Watchlist(checks.get(None), by_tool) if checks else None
    warnings = [warning for schema in whole for warning in schema.warnings]
    return Compiled(matcher, rewritten, watchlist, next(iter(unenforced), None), tuple(warnings[:_MOST_WARNINGS]))


def checks_alone(schema: Mapping[str, Any], tool: str) -> tuple[Checks, list[str]]:
    """For a tool whose grammar takes any object: checks of its whole schema, and warnings. Raises RecursionError."""
    document = read(schema, math.inf, lenient=True)
    return Checks(document, [document.root], tool), [_labelled(tool, warning) for warning in document.skipped]


def _concede(schemas: list[_Schema], refusal: GrammarError, attempt: Attempt) -> None:
    """Make the first concession that changes some schema, or else raise an error that names the one at fault."""
    reason = str(refusal)
    for concession in Concession:
        if concession is Concession.REWRITES and len(schemas) > 1 and not isinstance(refusal, TooComplexError):
            schemas = _refused_alone(schemas, attempt)  # From here on much is given up, so spare the others.
        changed = [schema.concede(concession) for schema in schemas if schema.may_gain(concession, reason)]
        if any(changed):
            return
    if len(schemas) != 1:
        raise refusal
    with schemas[0].named_in_errors():
        if BAD_PATTERN in reason:
            schemas[0].document.compile_patterns()  # It can say where the pattern is.
        raise SchemaError("", reason)


def _refused_alone(schemas: list[_Schema], attempt: Attempt) -> list[_Schema]:
    """The first schema that llguidance refuses, if it refuses any. Each attempt starts a process, so go by halves."""

    def is_refused(some: list[_Schema]) -> bool:
        root = {"lark_grammar": "start: " + " | ".join(f"@{schema.part['name']}" for schema in some)}
        try:
            attempt([root, *(schema.part for schema in some)])
        except GrammarError:
            return True
        return False

    while len(schemas) > 1:
        half = len(schemas) // 2
        schemas = schemas[:half] if is_refused(schemas[:half]) else schemas[half:]
    return schemas if is_refused(schemas) else []


class _Schema:
    """One part's schema, and the `part` that it comes to under the concessions made so far."""

    def __init__(self, given: Part, deadline: float) -> None:
        self.whole: list[str | None] = given["whole"]
        self._given = given
        self._concessions: set[Concession] = set()
        with self.named_in_errors():
            self.document = read(given["json_schema"], deadline, lenient=given["lenient"])
            self._rewrite()

    def _rewrite(self) -> None:
        self.rewriter = Rewriter(self.document, self._concessions)
        if self.rewriter.narrowed and Concession.OVERLAPPING_BRANCHES not in self._concessions:
            # llguidance might find two branches disjoint only because they were narrowed.
            self._concessions.add(Concession.OVERLAPPING_BRANCHES)
            self.rewriter = Rewriter(self.document, self._concessions)
        if self._given["by_argument"]:
            self.rewriter.leave_combinations()
        self.part: Part = {"json_schema": self.rewriter.rewritten | {"x-guidance": _options(self.document)}}
        if "name" in self._given:
            self.part["name"] = self._given["name"]

    def may_gain(self, concession: Concession, reason: str) -> bool:
        if concession is Concession.REWRITES and UNSATISFIABLE in reason and not self.rewriter.narrowed:
            return False  # That is none of our doing, and every value would fail its checks.
        return concession not in self._concessions and re.search(concession.value, reason) is not None

    def concede(self, concession: Concession) -> bool:
        """Returns whether that made a difference."""
        before = self.part
        self._concessions.add(concession)
        with self.named_in_errors():
            self._rewrite()
        return self.part != before

    @property
    def warnings(self) -> list[str]:
        return [_labelled(self._given["tool"], each) for each in (*self.document.skipped, *self.rewriter.warnings)]

    def checks(self, tool: str | None) -> Checks:
        with self.named_in_errors():
            self.document.compile_patterns()
            return Checks(self.document, self.rewriter.unenforced, tool)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (RecursionError, TimeoutError):
            raise GrammarError(_labelled(self._given["tool"], "it is too complex")) from None
        except ValueError as error:
            raise GrammarError(_labelled(self._given["tool"], str(error))) from None


def _options(document: Document) -> Mapping[str, Any]:
    nodes = document.nodes
    has_open_object = any(node.get("properties") and node.get("additionalProperties") is not False for node in nodes)
    texts = [[node.get("enum"), node.get("required")] for node in nodes]
    needs_escapes = "\\u00" in json.dumps(texts, ensure_ascii=False)
    return _OPTIONS | _NO_UNICODE_ESCAPES if has_open_object and not needs_escapes else _OPTIONS


def _labelled(tool: str | None, message: str) -> str:
    return message if tool is None else f"in the tool {tool}, {message}"
