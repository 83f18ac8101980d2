"""Compiling a constraint for one vocabulary, with llguidance."""

from __future__ import annotations

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from trimtab.errors import KnobError
from trimtab.knobs import Knobs
from trimtab.text.tokenizer import Tokenizer

CACHED_GRAMMARS = 64  # For each vocabulary.
_LIMITS = LLParserLimits(verbose_errors=False)
# One fixed layout, that of json.dumps. Whitespace is then bounded, and keys and punctuation are forced tokens.
# A schema's own "x-guidance" cannot loosen what is enforced.
_JSON_OPTIONS = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "coerce_one_of": False,
    "lenient": False,
}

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
    return {"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}}


def literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False)


def parts_of(knobs: Knobs) -> list[Part]:
    """The knobs' constraint as llguidance grammars, or none."""
    if knobs.json_schema is not None:
        return [schema_part(knobs.json_schema)]
    if knobs.regex is not None:
        return [{"lark_grammar": f"start: /{regex_to_lark(knobs.regex, 'dw')}/"}]
    if knobs.choice is not None:
        return [{"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, knobs.choice))}]
    if knobs.grammar is not None:
        try:
            return [{"lark_grammar": any_to_lark(knobs.grammar)}]
        except Exception as error:  # The converter raises whatever its parser runs into.
            raise GrammarError(f"it is neither GBNF nor Lark: {error}") from None
    return []


def compile_grammar(knobs: Knobs, tokenizer: Tokenizer, prefix: str = "") -> Grammar | None:
    """The knobs' constraint, if any, after a `prefix` that the output must begin with. Raises KnobError."""
    try:
        return compile_parts(parts_of(knobs), tokenizer, prefix)
    except GrammarError as error:
        raise KnobError([knobs.fault(knobs.constraint or "token_healing", f"cannot be enforced: {error}")]) from None


def compile_parts(parts: list[Part], tokenizer: Tokenizer, prefix: str = "") -> Grammar | None:
    """Compile grammars, of which the first is the root. Raises GrammarError."""
    if not parts and not prefix:
        return None
    lapses_after = None if parts else len(prefix.encode())
    if not parts:
        parts = [{"lark_grammar": f"start: TEXT\nTEXT: {literal(prefix)} /(?s:.*)/"}]
    elif prefix:
        parts = [{"lark_grammar": f"start: {literal(prefix)} @healed"}, {**parts[0], "name": "healed"}, *parts[1:]]
    with _COMPILERS_LOCK:
        if tokenizer not in _COMPILERS:
            _COMPILERS[tokenizer] = _Compiler(tokenizer)
        compiler = _COMPILERS[tokenizer]
    return Grammar(compiler.compile(json.dumps({"grammars": parts})), compiler.vocabulary, tokenizer, lapses_after)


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
        self._recent: OrderedDict[str, LLMatcher] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, source: str) -> LLMatcher:
        with self._lock:
            if source in self._recent:
                self._recent.move_to_end(source)
                return self._recent[source]
        try:
            matcher = LLMatcher(self.vocabulary, source, log_level=0, limits=_LIMITS)
        except ValueError as error:
            raise GrammarError(describe(str(error))) from None
        if warnings := matcher.get_grammar_warnings():
            raise GrammarError(describe(warnings[0]))
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # Some grammars compile, and then allow no first token.
        if trial.is_error():
            raise GrammarError(describe(trial.get_error()))
        with self._lock:
            self._recent[source] = matcher
            if len(self._recent) > CACHED_GRAMMARS:
                self._recent.popitem(last=False)
        return matcher


def describe(message: str) -> str:
    """llguidance's message, on one line."""
    return re.sub(r"\s+", " ", message.replace("<non-verbose/>", "")).strip()[:500]


_COMPILERS: WeakKeyDictionary[Tokenizer, _Compiler] = WeakKeyDictionary()
_COMPILERS_LOCK = threading.Lock()
