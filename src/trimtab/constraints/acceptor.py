"""Whether a stop string may end a constrained output."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trimtab.constraints.grammar import Grammar


class Acceptor:
    """Tells whether the output, cut at some point, would satisfy the grammar. Each byte is read about once."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._texts: list[str] = []
        self._read = 0  # How many of them the matcher has been given.

    def advance(self, text: str) -> None:
        """Add text that is certain to be in the output."""
        self._texts.append(text)

    def accepts(self, ending: str) -> bool:
        tokenize = self._grammar.vocabulary.greedy_tokenize
        self._matcher.consume_tokens(tokenize("".join(self._texts[self._read :])))
        self._read = len(self._texts)
        ahead = self._matcher.deep_copy()
        return ahead.consume_tokens(tokenize(ending)) and ahead.is_accepting() and self._passes_checks(ending)

    def _passes_checks(self, ending: str) -> bool:
        """A stop can cut a number short, and so make another value of it."""
        watchlist = self._grammar.watchlist
        if watchlist is None:
            return True
        answer = "".join([*self._texts, ending]).encode()[self._grammar.healed :]
        return watchlist.passes_as_answer(answer)
