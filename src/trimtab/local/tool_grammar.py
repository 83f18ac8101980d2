"""The grammars that hold a model to its own form of a call, and each call to its tool's schema."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from cachetools import LRUCache, cachedmethod

from trimtab.constraints.calls import CallGrammarWriter
from trimtab.constraints.gbnf import literal
from trimtab.constraints.grammar import Grammar, compile_parts
from trimtab.constraints.parts import GrammarError, Part
from trimtab.constraints.schemas.watching import Watchlist
from trimtab.errors import RequestError
from trimtab.text.formats.description import CallFormat, ChatFormat
from trimtab.text.formats.known import PLAIN
from trimtab.text.formats.parameters import Schema
from trimtab.text.replies.calls import CallOpening
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tools import Toolset, arguments_schema

_ANY_ARGUMENTS = {"type": "object"}
_CACHED_TOOLSETS = 16
_AGAIN = -1  # In a label, in place of the form that the model has opened.


@dataclass(frozen=True)
class OptionalCalls:
    """For a reply that is free until a call opens.

    One grammar serves every way in. Each of its branches begins with a label, which the model never writes: it is
    given to the grammar along with what the model has written of the call.
    """

    grammar: Grammar
    forms: tuple[CallFormat, ...]  # The model's own.
    names: tuple[str, ...]

    def call_to(self, name: str) -> Grammar:
        """The grammar of a whole call to this tool in the model's own form, and of the rest of the reply."""
        grammar = _after_text(self.grammar, _label(_AGAIN, self.names.index(name)).encode())
        assert grammar is not None
        return grammar

    def enter(self, opening: CallOpening, pending: bytes) -> tuple[Grammar, bool] | None:
        """The grammar from here on, and whether the reply ends with it; or None if this can be no valid call.

        `pending` is the start of a character that the last token left open.
        """
        form = opening.form
        name = opening.name
        ends_reply = form in self.forms and (name is None or not form.opener)
        if not ends_reply and form.argument is not None:
            return None
        tool = None if name is None else self.names.index(name)
        label = _label(self.forms.index(form) if ends_reply else None, tool)
        grammar = _after_text(self.grammar, label.encode() + opening.written.encode() + pending)
        return None if grammar is None else (grammar, ends_reply)


class CallCompiler:
    """For one model. `seconds` bounds each compilation, and what is compiled for one `tenant` serves no other."""

    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer, seconds: int) -> None:
        self._format = chat_format
        self._own = (*chat_format.calls, PLAIN)[0]
        self._tokenizer = tokenizer
        self._seconds = seconds
        self._recent = LRUCache[str, OptionalCalls](_CACHED_TOOLSETS)  # An agent sends the same tools each turn.
        self._lock = threading.Lock()

    def required(self, toolset: Toolset, tenant: str, *, otherwise: Sequence[Part] = (), header: str = "") -> Grammar:
        """Calls in the model's own form; or, given the parts of another constraint, either those or that."""
        schemas = {name: arguments_schema(name, function) for name, function in toolset.functions.items()}
        own = self._own
        # A schema that cannot be written argument by argument can still be enforced as JSON.
        for form in (own,) if own.argument is None else (own, PLAIN):
            writer = self._writer(toolset, schemas)
            try:
                branches = [writer.calls(form, after_reasoning=self._format.reasoning is not None)]
                if otherwise:
                    branches.append(writer.answer(header, otherwise))
                return self._compile(writer.parts(branches), tenant)
            except GrammarError as error:
                fault = error
        raise RequestError(f"tools: a call cannot be enforced: {fault}", param="tools")

    def answer(self, header: str, parts: Sequence[Part], tenant: str) -> Grammar:
        """A constraint, after the header that this model writes before any answer."""
        writer = self._writer(Toolset(()), {})
        return self._compile(writer.parts([writer.answer(header, parts)]), tenant)

    @cachedmethod(
        lambda self: self._recent,
        key=lambda self, toolset, tenant: json.dumps([tenant, toolset.functions, toolset.parallel]),
        lock=lambda self: self._lock,
    )
    def optional(self, toolset: Toolset, tenant: str) -> OptionalCalls:
        """No tool's schema is refused: where the grammar cannot enforce one, it takes any object, which is checked."""
        schemas: dict[str, Schema] = {}
        warnings = []
        for name, function in toolset.functions.items():
            try:
                schemas[name] = arguments_schema(name, function)
            except RequestError as error:
                schemas[name] = {**function["parameters"], **_ANY_ARGUMENTS}
                warnings.append(f"{error}, so their type is ignored")
        try:
            grammar = self._compile_entries(toolset, schemas, tenant)
        except GrammarError:
            try:
                grammar = self._compile_checked(toolset, schemas, self._refused(toolset, schemas, tenant), tenant)
            except GrammarError:  # They are too much only together.
                grammar = self._compile_checked(toolset, schemas, list(schemas), tenant)
        grammar = replace(grammar, warnings=(*warnings, *grammar.warnings))
        return OptionalCalls(grammar, self._format.calls, tuple(schemas))

    def _refused(self, toolset: Toolset, schemas: Mapping[str, Schema], tenant: str) -> list[str]:
        """Found by halving, since an agent may bring a hundred tools and each attempt starts a process."""
        try:
            self._compile_entries(toolset, schemas, tenant)
        except GrammarError:
            if len(schemas) == 1:
                return list(schemas)
            items = list(schemas.items())
            first = dict(items[: len(items) // 2])
            second = dict(items[len(items) // 2 :])
            return self._refused(toolset, first, tenant) + self._refused(toolset, second, tenant)
        return []

    def _compile_checked(
        self, toolset: Toolset, schemas: Mapping[str, Schema], checked: list[str], tenant: str
    ) -> Grammar:
        """The schemas of the `checked` tools are left wholly to the watchlist."""
        from trimtab.constraints.schemas.enforcing import checks_alone  # Its libraries would slow every start.

        grammar = self._compile_entries(toolset, {**schemas, **dict.fromkeys(checked, _ANY_ARGUMENTS)}, tenant)
        checks = dict(grammar.watchlist.tools) if grammar.watchlist else {}
        warnings = list(grammar.warnings)
        for name in checked:
            with suppress(RecursionError):  # Then the final check fails any call to it.
                checks[name], more = checks_alone(schemas[name], name)
                warnings += more
        return replace(grammar, watchlist=Watchlist(None, checks), warnings=tuple(warnings))

    def _compile_entries(self, toolset: Toolset, schemas: Mapping[str, Schema], tenant: str) -> Grammar:
        writer = self._writer(toolset, schemas, lenient=True)
        entries = {_label(None, tool): writer.json_arguments(name) for tool, name in enumerate(schemas)}
        entries |= {_label(_AGAIN, tool): writer.call_to(self._own, name) for tool, name in enumerate(schemas)}
        openers = set()
        for index, form in enumerate(self._format.calls):
            if not form.opener:
                entries |= {_label(index, tool): writer.after_head(form, name) for tool, name in enumerate(schemas)}
            elif form.opener not in openers:  # The parser reports the first form with each.
                openers.add(form.opener)
                entries[_label(index, None)] = writer.after_opener(form)
        return self._compile(writer.parts([f"{literal(label)} {rest}" for label, rest in entries.items()]), tenant)

    def _writer(self, toolset: Toolset, schemas: Mapping[str, Schema], *, lenient: bool = False) -> CallGrammarWriter:
        return CallGrammarWriter(schemas, self._tokenizer, parallel=toolset.parallel, lenient=lenient)

    def _compile(self, parts: list[Part], tenant: str) -> Grammar:
        grammar = compile_parts(parts, self._tokenizer, seconds=self._seconds, takes_back=True, tenant=tenant)
        assert grammar is not None
        return grammar


def after_tokens(grammar: Grammar, tokens: list[int]) -> Grammar | None:
    """The grammar of what may follow these tokens, or None if it does not begin with them."""
    matcher = grammar.matcher.deep_copy()
    return replace(grammar, matcher=matcher) if matcher.try_consume_tokens(tokens) == len(tokens) else None


def _label(form: int | None, tool: int | None) -> str:
    return f"form {form} tool {tool};"


def _after_text(grammar: Grammar, text: bytes) -> Grammar | None:
    """Like `after_tokens`, but the text may have other blanks than the grammar wants."""
    matcher = grammar.matcher.deep_copy()

    def consume(data: bytes) -> bool:
        tokens = grammar.vocabulary.tokenize_bytes(data)
        return matcher.try_consume_tokens(tokens) == len(tokens)

    for byte in (text[place : place + 1] for place in range(len(text))):
        if consume(byte) or byte.isspace():
            continue
        wanted = matcher.compute_ff_bytes()
        blanks = wanted[: len(wanted) - len(wanted.lstrip())]
        if not (blanks and consume(blanks) and consume(byte)):
            return None
    return replace(grammar, matcher=matcher)
