"""Compiling a constraint for one vocabulary, with llguidance."""

from __future__ import annotations

import json
import re
import threading
import time
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakMethod

from cachetools import LRUCache
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from trimtab.constraints import COMPILE_SECONDS, preflight
from trimtab.constraints.gbnf import literal
from trimtab.constraints.parts import GrammarError, Part, TooComplexError, parts_of
from trimtab.errors import KnobError
from trimtab.knobs import Knobs
from trimtab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from trimtab.constraints.schemas.enforcing import Compiled
    from trimtab.constraints.schemas.watching import Watchlist

# Compile time stands in for memory, which llguidance does not report: a slow grammar takes several places in the cache.
CACHE_PLACES = 64  # For each vocabulary.
SECONDS_PER_PLACE = 2 * COMPILE_SECONDS / CACHE_PLACES
_REWORDED = {
    r"<non-verbose/>": "",
    r"\s+": " ",
    r"^panic: (.*?) <backtrace>.*": r"llguidance failed on it (\1)",
    r"(?: while processing|:) json-schema:\S*": "",  # It names a definition of the rewritten schema.
    r"^NoExtensionBias": "no text in this vocabulary satisfies it",
}


@dataclass(frozen=True)
class Grammar:
    """A compiled constraint. Samplers copy its matcher, so any number can share it."""

    matcher: LLMatcher
    vocabulary: LLTokenizer
    tokenizer: Tokenizer
    lapses_after: int | None = None  # For a constraint on the first so many bytes only.
    watchlist: Watchlist | None = None  # What the matcher leaves to be checked as each value closes.
    warnings: tuple[str, ...] = ()
    healed: int = 0  # Bytes at the start of the output that only rewrite the prompt.


def compile_grammar(knobs: Knobs, tokenizer: Tokenizer, prefix: str = "", **options: Any) -> Grammar | None:
    """The knobs' constraint, if any, with the options of `compile_parts`. Raises KnobError."""
    try:
        return compile_parts(parts_of(knobs), tokenizer, prefix, **options)
    except GrammarError as error:
        raise KnobError([knobs.fault(knobs.constraint or "token_healing", f"cannot be enforced: {error}")]) from None


def compile_parts(
    parts: list[Part],
    tokenizer: Tokenizer,
    prefix: str = "",
    *,
    seconds: int = COMPILE_SECONDS,
    takes_back: bool = False,
    tenant: str = "",
) -> Grammar | None:
    """Compile grammars, of which the first is the root, in about so much processor time. Raises GrammarError.

    The output must begin with the `prefix`.
    `takes_back` says that the caller will watch the grammar's `watchlist`, and take back a value that fails.
    """
    if not parts and not prefix:
        return None
    with _COMPILERS_LOCK:
        if tokenizer not in _COMPILERS:
            _COMPILERS[tokenizer] = _Compiler(tokenizer)
        compiler = _COMPILERS[tokenizer]
    healed = len(prefix.encode())
    if not parts:
        matcher = compiler.compile([{"lark_grammar": f"start: TEXT\nTEXT: {literal(prefix)} /(?s:.*)/"}])
        return Grammar(matcher, compiler.vocabulary, tokenizer, lapses_after=healed, healed=healed)
    compiled = compiler.cached(parts, seconds, tenant)
    if compiled.unenforced and not takes_back:
        raise GrammarError(
            f"{compiled.unenforced} is checked as its value closes, which needs a loop that can take tokens back, "
            "such as that of trimtab.load or trimtab serve"
        )
    matcher = compiled.matcher
    if prefix:  # It changes with every keystroke and can do no harm, so it gets no preflight and no place in the cache.
        root, *others = compiled.parts
        after_prefix = {"lark_grammar": f"start: {literal(prefix)} @healed"}
        matcher = compiler.compile([after_prefix, root | {"name": "healed"}, *others])
    return Grammar(matcher, compiler.vocabulary, tokenizer, None, compiled.watchlist, compiled.warnings, healed)


class _TokenSource(SimpleNamespace):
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
        source = _TokenSource(
            tokens=list(tokenizer.pieces),
            special_token_ids=sorted({*tokenizer.special, *tokenizer.end_tokens}),
            eos_token_id=tokenizer.end_tokens[0],
            bos_token_id=None,
            encode=WeakMethod(tokenizer.encode_exactly),  # A strong one would keep the tokenizer forever.
        )
        self.vocabulary = LLTokenizer(TokenizerWrapper(source), eos_token=list(tokenizer.end_tokens))
        self._controls = [tokenizer.pieces[token] for token in source.special_token_ids]
        self._recent: LRUCache[tuple[str, str], tuple[Compiled, int]] = LRUCache(CACHE_PLACES, itemgetter(1))
        self._lock = threading.Lock()

    def compile(self, parts: list[Part]) -> LLMatcher:
        try:
            matcher = LLMatcher(self.vocabulary, _source(parts), log_level=0, limits=preflight.LIMITS)
        except ValueError as error:
            raise GrammarError(describe(str(error))) from None
        if fault := preflight.fault_of(matcher):
            raise GrammarError(describe(fault))
        return matcher

    def _compile_if_affordable(self, parts: list[Part], seconds: int) -> LLMatcher:
        if not preflight.is_affordable(_source(parts), seconds, self._controls, self.vocabulary.vocab_size):
            bounds = f"{seconds} s or {preflight.MEMORY >> 20} MiB"
            raise TooComplexError(f"it is too complex: it nests too deeply, or compiling it takes more than {bounds}")
        return self.compile(parts)

    def cached(self, parts: list[Part], seconds: int, tenant: str) -> Compiled:
        """Tenants share no entry, or the time of a request would tell one what another has asked for."""
        from trimtab.constraints.schemas.enforcing import compile_with_schemas  # Its libraries would slow every start.

        key = tenant, _source(parts)
        with self._lock:
            if key in self._recent:
                return self._recent[key][0]
        began = time.thread_time()
        compiled = compile_with_schemas(parts, partial(self._compile_if_affordable, seconds=seconds), seconds)
        places = 1 + int((time.thread_time() - began) / SECONDS_PER_PLACE)
        with self._lock:
            self._recent[key] = compiled, min(places, CACHE_PLACES)
        return compiled


def _source(parts: list[Part]) -> str:
    try:
        return json.dumps({"grammars": parts})
    except (ValueError, RecursionError) as error:
        raise GrammarError(str(error)) from None


def describe(message: str) -> str:
    """llguidance's message, on one short line."""
    for theirs, ours in _REWORDED.items():
        message = re.sub(theirs, ours, message)
    return message.strip()[:300]


_COMPILERS: WeakKeyDictionary[Tokenizer, _Compiler] = WeakKeyDictionary()
_COMPILERS_LOCK = threading.Lock()
