"""Compiling a constraint for one vocabulary, with llguidance."""

from __future__ import annotations

import json
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark

from trimtab.constraints import trial
from trimtab.constraints.gbnf import is_gbnf, to_lark
from trimtab.constraints.gbnf import literal as literal
from trimtab.constraints.schema import enforceable
from trimtab.errors import KnobError
from trimtab.knobs import Knobs
from trimtab.text.tokenizer import Tokenizer

COMPILE_SECONDS = 2  # Of processor time.
# For each vocabulary. Compile time stands in for memory, which llguidance does not report.
CACHED_GRAMMARS, CACHED_SECONDS = 64, 2.0
_REWORDED = {
    r"<non-verbose/>": "",
    r"\s+": " ",
    r"oneOf constraints are not supported.*": "oneOf needs alternatives that plainly exclude each other; use anyOf",
    r"^NoExtensionBias": "no text in this vocabulary satisfies it",
}

# llguidance would ignore it.
_RULE_TEMPERATURE = re.compile(r"^[ \t]*+[\w?!-]++ *+\[[^\]\n]*\btemperature *+=", re.MULTILINE)

Part = dict[str, Any]  # One of llguidance's grammars: {"lark_grammar": …} or {"json_schema": …}, maybe with a "name".


class GrammarError(ValueError):
    """A grammar is malformed, too complex, or asks for something that cannot be enforced."""


@dataclass(frozen=True)
class Grammar:
    """A compiled constraint. Samplers copy its matcher, so any number can share it."""

    matcher: LLMatcher
    vocabulary: LLTokenizer
    tokenizer: Tokenizer
    lapses_after: int | None = None  # For a constraint on the first so many bytes only.

    def __deepcopy__(self, memo: object) -> Grammar:
        return self


def schema_part(schema: Mapping[str, Any]) -> Part:
    return {"json_schema": schema}


def parts_of(knobs: Knobs) -> list[Part]:
    """The knobs' constraint as llguidance grammars, or none."""
    if knobs.json_schema is not None:
        return [schema_part(knobs.json_schema)]
    if knobs.regex is not None:
        if (len(knobs.regex) - len(knobs.regex.rstrip("\\"))) % 2:
            raise GrammarError("it ends with a lone backslash")
        return [{"lark_grammar": f"start: /{regex_to_lark(knobs.regex, 'dw')}/"}]
    if knobs.choice is not None:
        return [{"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, knobs.choice))}]
    return [] if knobs.grammar is None else [{"lark_grammar": _as_lark(knobs.grammar)}]


def _as_lark(grammar: str) -> str:
    if not is_gbnf(grammar):
        if _RULE_TEMPERATURE.search(grammar):
            raise GrammarError("a rule's temperature is not supported; use the knob")
        return grammar
    try:
        return to_lark(grammar)
    except ValueError as error:
        raise GrammarError(str(error)) from None


def compile_grammar(
    knobs: Knobs, tokenizer: Tokenizer, prefix: str = "", *, seconds: int = COMPILE_SECONDS
) -> Grammar | None:
    """The knobs' constraint, if any, after a `prefix` that the output must begin with. Raises KnobError."""
    try:
        return compile_parts(parts_of(knobs), tokenizer, prefix, seconds=seconds)
    except GrammarError as error:
        raise KnobError([knobs.fault(knobs.constraint or "token_healing", f"cannot be enforced: {error}")]) from None


def compile_parts(
    parts: list[Part], tokenizer: Tokenizer, prefix: str = "", *, seconds: int = COMPILE_SECONDS
) -> Grammar | None:
    """Compile grammars, of which the first is the root, in at most so much processor time. Raises GrammarError."""
    if not parts and not prefix:
        return None
    with _COMPILERS_LOCK:
        if tokenizer not in _COMPILERS:
            _COMPILERS[tokenizer] = _Compiler(tokenizer)
        compiler = _COMPILERS[tokenizer]
    if not parts:
        matcher = compiler.compile([{"lark_grammar": f"start: TEXT\nTEXT: {literal(prefix)} /(?s:.*)/"}])
        return Grammar(matcher, compiler.vocabulary, tokenizer, len(prefix.encode()))
    matcher = compiler.cached(parts, seconds)
    if prefix:  # It changes with every keystroke and can do no harm, so it gets no trial and no place in the cache.
        healed = [{"lark_grammar": f"start: {literal(prefix)} @healed"}, {**parts[0], "name": "healed"}, *parts[1:]]
        matcher = compiler.compile(healed)
    return Grammar(matcher, compiler.vocabulary, tokenizer)


class _Vocabulary(SimpleNamespace):
    """The shape that llguidance's TokenizerWrapper reads."""

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance tries bytes first, and then sends text")
        tokens: list[int] = self.encode()(text)
        return tokens


class _Compiler:
    """One vocabulary's token trie, and the grammars last compiled for it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_tokens:
            raise GrammarError("the tokenizer has no end token")
        source = _Vocabulary(
            tokens=list(tokenizer.pieces),
            special_token_ids=sorted({*tokenizer.special, *tokenizer.end_tokens}),
            eos_token_id=tokenizer.end_tokens[0],
            bos_token_id=None,
            encode=WeakMethod(tokenizer.encode_exactly),  # A strong one would keep the tokenizer forever.
        )
        self.vocabulary = LLTokenizer(TokenizerWrapper(source), eos_token=list(tokenizer.end_tokens))
        self._controls = [tokenizer.pieces[token] for token in source.special_token_ids]
        self._recent: OrderedDict[str, tuple[LLMatcher, float]] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, parts: list[Part]) -> LLMatcher:
        try:
            matcher = LLMatcher(self.vocabulary, _source(parts), log_level=0, limits=trial.LIMITS)
        except ValueError as error:
            raise GrammarError(describe(str(error))) from None
        if fault := trial.fault_of(matcher):
            raise GrammarError(describe(fault))
        return matcher

    def cached(self, parts: list[Part], seconds: int) -> LLMatcher:
        source, recent = _source(parts), self._recent
        with self._lock:
            if source in recent:
                recent.move_to_end(source)
                return recent[source][0]
        if not trial.is_affordable(source, seconds, self._controls, self.vocabulary.vocab_size):
            bounds = f"{seconds} s or {trial.MEMORY >> 20} MiB"
            raise GrammarError(f"it is too complex: it nests too deeply, or compiling it takes more than {bounds}")
        began, matcher = time.thread_time(), self.compile(parts)
        with self._lock:
            recent[source] = matcher, time.thread_time() - began
            while len(recent) > CACHED_GRAMMARS or sum(cost for _, cost in [*recent.values()][:-1]) > CACHED_SECONDS:
                recent.popitem(last=False)
        return matcher


def _source(parts: list[Part]) -> str:
    try:
        grammars = [
            part | schema_part(enforceable(part["json_schema"])) if "json_schema" in part else part for part in parts
        ]
        return json.dumps({"grammars": grammars})
    except (ValueError, RecursionError) as error:
        raise GrammarError(str(error)) from None


def describe(message: str) -> str:
    """llguidance's message, on one short line."""
    for theirs, ours in _REWORDED.items():
        message = re.sub(theirs, ours, message)
    return message.strip()[:300]


_COMPILERS: WeakKeyDictionary[Tokenizer, _Compiler] = WeakKeyDictionary()
_COMPILERS_LOCK = threading.Lock()
