"""Which pieces of a grammar over characters may be handed to llguidance's lexer whole.

The lexer is far faster than the parser, but it is greedy: it never ends a lexeme while it, or any other that began at
the same place, can take the next byte. So `ws "\\n"` never ends if `ws` takes newlines. Each piece without recursion
starts out as one lexeme. Any that could take a byte from what follows is split into its parts, until none can. A
single character never can, so this ends, and the grammar then means just what it says.

To find those pieces, the grammar is read as a finite automaton, in which a rule may return to any of its callers. That
allows more texts than the grammar does, so it can split a piece needlessly, but cannot miss one.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

_MOST_STEPS = 2_000_000  # About half a second. Past that, every lexeme is one character.
_ASCII = 2**128 - 1
_BEYOND_ASCII = 2**128  # One bit for all the rest, since the lexer decides on a character's first byte.
_TOKEN = 2**129


@dataclass(eq=False)
class Characters:
    """Any one character in some ranges of code points, or outside them."""

    spans: list[tuple[int, int]]
    negated: bool = False


@dataclass(eq=False)
class TokenReference:
    lark: str


@dataclass(eq=False)
class RuleReference:
    name: str


@dataclass(eq=False)
class Concatenation:
    items: list[Expression]


@dataclass(eq=False)
class Alternation:
    options: list[Expression]


@dataclass(eq=False)
class Repeat:
    item: Expression
    least: int
    most: int | None


Expression: TypeAlias = Characters | TokenReference | RuleReference | Concatenation | Alternation | Repeat


class _TooLargeError(Exception):
    pass


def lexemes_of(rules: Mapping[str, Expression], start: RuleReference) -> set[Expression]:
    """The expressions that are one lexeme wherever the parser meets them."""
    lexemes = _without_recursion(rules, start)
    if start in lexemes:
        return lexemes  # Nothing follows the one lexeme.
    steps = iter(range(_MOST_STEPS))
    try:
        while greedy := _Automaton(rules, lexemes, start, steps).greedy_lexemes():
            lexemes -= greedy
    except (_TooLargeError, RecursionError):
        return set()
    return lexemes


def _parts(expression: Expression) -> list[Expression]:
    match expression:
        case Concatenation():
            return expression.items
        case Alternation():
            return expression.options
        case Repeat():
            return [expression.item]
    return []


def _without_recursion(rules: Mapping[str, Expression], start: RuleReference) -> set[Expression]:
    """And without tokens, which the lexer cannot hold."""
    needs: dict[Expression, list[Expression]] = {}
    unread: list[Expression] = [start]
    while unread:
        if (expression := unread.pop()) not in needs:
            needs[expression] = (
                [rules[expression.name]] if isinstance(expression, RuleReference) else _parts(expression)
            )
            unread += needs[expression]
    sorter = TopologicalSorter(needs)
    with suppress(CycleError):  # It still yields all that depends on no cycle.
        sorter.prepare()
    found: set[Expression] = set()
    while ready := [expression for expression in sorter.get_ready() if not isinstance(expression, TokenReference)]:
        found.update(ready)
        sorter.done(*ready)
    return found


def _bits(characters: Characters) -> int:
    bits = 0
    for first, last in characters.spans:
        bits |= (2 ** (min(last, 127) + 1) - 1) >> min(first, 128) << min(first, 128)
    if characters.negated:
        return _ASCII & ~bits | _BEYOND_ASCII
    return bits | _BEYOND_ASCII if any(last > 127 for _, last in characters.spans) else bits


class _State:
    def __init__(self, lexeme: Expression | None) -> None:
        self.lexeme = lexeme  # The one that this state is inside of. None between lexemes.
        self.free: list[_State] = []  # Reached without reading anything.
        self.reading: list[tuple[int, _State]] = []  # Reached by reading a character with one of some bits.


Moves = list[tuple[int, _State]]


class _Automaton:
    def __init__(
        self, rules: Mapping[str, Expression], lexemes: set[Expression], start: RuleReference, steps: Iterator[int]
    ) -> None:
        self._rules = rules
        self._lexemes = lexemes
        self._steps = steps
        self._calls: dict[str, tuple[_State, _State]] = {}  # Each rule's entry and exit.
        self._unbuilt: list[str] = []
        self._moves: dict[_State, tuple[Moves, Moves]] = {}
        self._start = _State(None)
        self._add(start, self._start)
        while self._unbuilt:
            name = self._unbuilt.pop()
            entry, exit_ = self._calls[name]
            self._add(rules[name], entry).free.append(exit_)

    def greedy_lexemes(self) -> set[Expression]:
        """Follows two readings of the same text, to find where one ends a lexeme and the other reads on."""
        greedy: set[Expression] = set()
        seen = {(self._start, self._start)}
        unvisited = list(seen)
        while unvisited:
            one, other = unvisited.pop()
            one_within, one_after = self._moves_from(one)
            other_within, other_after = self._moves_from(other)
            if other.lexeme is not None and list(self._in_step(one_after, other_within)):
                greedy.add(other.lexeme)
            for pair in (*self._in_step(one_within, other_within), *self._in_step(one_after, other_after)):
                if pair not in seen:
                    seen.add(pair)
                    unvisited.append(pair)
        return greedy

    def _step(self) -> None:
        if next(self._steps, None) is None:
            raise _TooLargeError

    def _in_step(self, moves: Moves, other_moves: Moves) -> Iterator[tuple[_State, _State]]:
        for bits, state in moves:
            for other_bits, other_state in other_moves:
                self._step()
                if bits & other_bits:
                    yield state, other_state

    def _moves_from(self, origin: _State) -> tuple[Moves, Moves]:
        """Those that go on with the current lexeme, and those that end it and begin another."""
        if origin not in self._moves:
            within: Moves = []
            after: Moves = []
            seen = {(origin, origin.lexeme is None)}
            unvisited = list(seen)
            while unvisited:
                self._step()
                state, has_ended = unvisited.pop()
                (after if has_ended else within).extend(state.reading)
                fresh = {(each, has_ended or each.lexeme is None) for each in state.free} - seen
                seen |= fresh
                unvisited += fresh
            self._moves[origin] = (within, after)
        return self._moves[origin]

    def _add(self, expression: Expression, state: _State) -> _State:
        """Adds the ways through `expression` from `state`, and returns the state after it."""
        self._step()
        if state.lexeme is None and (
            expression in self._lexemes or isinstance(expression, Characters | TokenReference)
        ):
            inside = self._new_state(expression, after=state)
            return self._new_state(None, after=self._add(expression, inside))
        end = _State(state.lexeme)
        match expression:
            case Characters():
                state.reading.append((_bits(expression), end))
            case TokenReference():
                state.reading.append((_TOKEN, end))
            case RuleReference() if state.lexeme is not None:
                return self._add(self._rules[expression.name], state)
            case RuleReference():
                if expression.name not in self._calls:
                    self._calls[expression.name] = (_State(None), _State(None))
                    self._unbuilt.append(expression.name)
                entry, exit_ = self._calls[expression.name]
                state.free.append(entry)
                exit_.free.append(end)
            case Concatenation():
                for item in expression.items:
                    state = self._add(item, state)
                return state
            case Alternation():
                for option in expression.options:
                    self._add(option, state).free.append(end)
            case Repeat():
                first = self._new_state(state.lexeme, after=state)
                last = self._add(expression.item, first)
                last.free.append(end)
                if expression.most is None or expression.most > 1:  # Any count stands for all.
                    last.free.append(first)
                if expression.least == 0:
                    state.free.append(end)
        return end

    @staticmethod
    def _new_state(lexeme: Expression | None, after: _State) -> _State:
        state = _State(lexeme)
        after.free.append(state)
        return state
