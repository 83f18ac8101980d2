"""A constraint compiled over bytes, by which a gateway tells whether a stop may end the upstream's text."""

from __future__ import annotations

from functools import cache, partial

from trimtab.constraints.grammar import Grammar, compile_grammar
from trimtab.errors import KnobError
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.sharing import SharedWork
from trimtab.text.tokenizer import Tokenizer

_GRAMMARS = SharedWork[Grammar | None](size=4)  # So that a failure, which may be slow, happens once for all prompts.


def byte_grammar(knobs: Knobs, seconds: int) -> Grammar | None:
    """None for one that only the upstream can compile, such as a grammar that names the model's tokens."""
    constraints = [getattr(knobs, name) for name in CONSTRAINTS]
    return _GRAMMARS.result(constraints, partial(_compiled, knobs, seconds))


def _compiled(knobs: Knobs, seconds: int) -> Grammar | None:
    try:
        return compile_grammar(knobs, _byte_tokenizer(), seconds=seconds, takes_back=True)
    except KnobError:
        return None


@cache
def _byte_tokenizer() -> Tokenizer:
    pieces = [bytes([byte]) for byte in range(256)]
    end = len(pieces)
    return Tokenizer([*pieces, b"<|end|>"], lambda text, _: list(text.encode()), end_tokens=[end], special=[end])
