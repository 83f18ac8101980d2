"""The last word on a reply that has ended, or that a stop would end, whoever wrote it and whatever a grammar missed.

Each function names the fault, or returns None. A keyword that cannot be read, such as a remote `$ref`, has no say.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from trimtab.errors import brief
from trimtab.text.tools import REQUIRED, CallDelta, Toolset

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


def reply_fault(
    answer: str, pieces: Sequence[CallDelta], schema: Mapping[str, Any] | None, toolset: Toolset | None
) -> str | None:
    """`pieces` are those of all the calls. A reply with a call owes no answer."""
    if pieces:
        return next(filter(None, (call_fault(toolset, *call) for call in _joined(pieces))), None) if toolset else None
    if toolset and toolset.choice == REQUIRED:
        return "there is no tool call, though one was required"
    return None if schema is None else answer_fault(schema, answer)


def answer_fault(schema: Mapping[str, Any], text: str) -> str | None:
    fault = _json_fault(schema, text)
    return fault and f"the answer {fault}"


def call_fault(toolset: Toolset, name: str, arguments: str) -> str | None:
    """`arguments` is their JSON."""
    if name not in toolset.functions:
        return f"there is a call to {brief(name)}, which is not among the tools that may be called"
    parameters = toolset.functions[name].get("parameters", {})
    fault = _json_fault({**parameters, "type": "object"}, arguments)
    return fault and f"the call to {name} {fault}"


def _joined(pieces: Sequence[CallDelta]) -> list[tuple[str, str]]:
    names = {piece.index: piece.name for piece in pieces if piece.name is not None}
    arguments: dict[int, list[str]] = {index: [] for index in names}
    for piece in pieces:
        arguments[piece.index].append(piece.arguments)
    return [(name, "".join(arguments[index])) for index, name in names.items()]


def _json_fault(schema: Mapping[str, Any], text: str) -> str | None:
    # Their libraries would slow every start.
    from trimtab.constraints.schemas.reading import read
    from trimtab.constraints.schemas.validation import Validator

    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        return f"is not JSON: {error}"
    try:
        document = read(schema, math.inf, lenient=True)
        failure = Validator(document).first_error(document.root, value)
    except (ValueError, RecursionError, TimeoutError) as error:
        return f"could not be checked against its schema: {error}"
    if failure is None:
        return None
    place = failure.json_path.removeprefix("$").removeprefix(".")[-150:]
    return f"fails its schema's {failure.validator}" + (f" at {place}" if place else "")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")
