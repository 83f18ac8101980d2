"""GBNF, llama.cpp's grammar notation, as the Lark that llguidance reads.

llguidance's own converter garbles \\u escapes, leaves the newline out of `.`, and takes quadratic time.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import groupby

from trimtab.constraints.lexemes import (
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Repeat,
    RuleReference,
    TokenReference,
    lexemes_of,
)
from trimtab.errors import brief

_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_HEAD = re.compile(rf"{_SPACE}([\w-]++)\s*+::=")
_ITEM = re.compile(
    rf"""{_SPACE}(
        [\w-]++ | [()|*+?.] | "(?:\\.|[^"\\])*+" | \[(?:\\.|[^\]\\])*+\] | !?<[^<>\s]++>
        | \{{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\}} | \Z
    )""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[\w-]+")
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-^'}
_SHORT = 32  # Characters in a rule that is written out where it is used.
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(text: str) -> bool:
    return _HEAD.match(text) is not None


def literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def to_lark(text: str) -> str:
    """Raises ValueError."""
    items = _items_by_rule(text)
    used = {item for each in items.values() for item in each if _NAME.fullmatch(item)}
    if missing := {"root", *used} - items.keys():
        raise ValueError(f"the rule {brief(min(missing))} is not defined")
    try:
        rules = {name: _expression(name, each) for name, each in items.items()}
        return _Lark(rules).text()
    except RecursionError:
        raise ValueError("it is too complex: it nests too deeply") from None


def _items_by_rule(text: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    items: list[str] = []
    position = 0
    while position < len(text):
        if match := _HEAD.match(text, position):
            items = rules[match[1]] = []
        elif match := _ITEM.match(text, position):
            items += filter(None, [match[1]])
        else:
            rest = text[position:].lstrip()
            line = text.count("\n", 0, len(text) - len(rest)) + 1
            raise ValueError(f"line {line} is not GBNF, at {rest[:20]!r}")
        position = match.end()
    return rules


def _expression(rule: str, items: list[str]) -> Expression:
    groups: list[list[list[Expression]]] = [[[]]]  # For each open parenthesis, its alternatives so far.
    for item in items:
        current = groups[-1][-1]
        if item == "(":
            groups.append([[]])
        elif item == ")":
            closed = groups.pop()
            if not groups:
                break
            groups[-1][-1].append(_group(closed))
        elif item == "|":
            groups[-1].append([])
        elif item[0] in "*+?{":
            if not current:
                raise ValueError(f"the rule {brief(rule)} has {item} with nothing before it")
            current.append(Repeat(current.pop(), *_counts(item)))
        else:
            current.append(_atom(item))
    if len(groups) != 1:
        raise ValueError(f"the rule {brief(rule)} has an unmatched parenthesis")
    return _group(groups[0])


def _group(alternatives: list[list[Expression]]) -> Expression:
    options = [items[0] if len(items) == 1 else Concatenation(items) for items in alternatives]
    return options[0] if len(options) == 1 else Alternation(options)


def _counts(item: str) -> tuple[int, int | None]:
    if item in _REPEATS:
        return _REPEATS[item]
    least, comma, most = "".join(item[1:-1].split()).partition(",")
    if not comma:
        return int(least), int(least)
    if most and int(most) < int(least):
        raise ValueError(f"{item} allows no number of repeats")
    return int(least), int(most) if most else None


def _atom(item: str) -> Expression:
    if item[0] == '"':
        codes = map(_code_point, _CHARACTER.findall(item[1:-1]))
        return Concatenation([Characters([(code, code)]) for code in codes])
    if item[0] == "[":
        return _character_class(item[1:-1])
    if item == ".":
        return Characters([], negated=True)
    if item.startswith("!<["):
        return TokenReference(f"<[^{item[3:]}")
    if item[0] == "!":
        raise ValueError(f"{item} needs the token's id, as in !<[7]>")
    return TokenReference(item) if item[0] == "<" else RuleReference(item)


def _character_class(body: str) -> Characters:
    letters = _CHARACTER.findall(body.removeprefix("^"))
    spans = []
    index = 0
    while index < len(letters):
        is_range = index + 2 < len(letters) and letters[index + 1] == "-"
        last = index + 2 if is_range else index
        spans.append((_code_point(letters[index]), _code_point(letters[last])))
        index = last + 1
    return Characters(spans, negated=body.startswith("^"))


def _code_point(character: str) -> int:
    if len(character) > 2:
        return ord(chr(min(int(character[2:], 16), 0x110000)))  # chr refuses that with a ValueError.
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not one of GBNF's escapes")
    return ord(_ESCAPES[character[1]] if len(character) == 2 else character)


class _Lark:
    """A rule becomes a Lark rule (r0), a terminal (T0) or both, by how it is used."""

    def __init__(self, rules: dict[str, Expression]) -> None:
        self._rules = rules
        self._start = RuleReference("root")
        self._lexemes = lexemes_of(rules, self._start)
        self._names: dict[tuple[Expression, bool], str] = {}
        self._unwritten: list[tuple[Expression, bool]] = []

    def text(self) -> str:
        lines = [f"start: {self._written(self._start, in_terminal=False)}"]
        while self._unwritten:
            expression, is_terminal = self._unwritten.pop()
            lines.append(f"{self._names[expression, is_terminal]}: {self._written(expression, is_terminal)}")
        return "\n".join(lines)

    def _name(self, expression: Expression, is_terminal: bool) -> str:
        if (expression, is_terminal) not in self._names:
            self._names[expression, is_terminal] = f"{'T' if is_terminal else 'r'}{len(self._names)}"
            self._unwritten.append((expression, is_terminal))
        return self._names[expression, is_terminal]

    def _written(self, expression: Expression, in_terminal: bool) -> str:
        match expression:
            case TokenReference():
                return expression.lark
            case Characters():
                return _written_characters(expression)
            case RuleReference():
                return self._name(self._rules[expression.name], in_terminal or expression in self._lexemes)
        if not in_terminal and expression in self._lexemes:
            return self._name(expression, is_terminal=True)
        if isinstance(expression, Repeat):
            if expression.most == 0:
                return '""'
            return f"({self._written(expression.item, in_terminal)}){_written_counts(expression)}"
        if isinstance(expression, Alternation):
            return f"({' | '.join(self._written(option, in_terminal) for option in expression.options)})"
        if not in_terminal:
            return " ".join(self._written(item, in_terminal) for item in expression.items) or '""'
        # Adjacent texts are joined, since llguidance fails on one text split in two ways, as in "a" "bc" | "abc".
        written = []
        for is_text, items in groupby(self._flattened(expression), key=lambda item: bool(_only_letter(item))):
            if is_text:
                written.append(literal("".join(map(_only_letter, items))))
            else:
                written += [self._written(item, in_terminal) for item in items]
        return " ".join(written) or '""'

    def _flattened(self, concatenation: Concatenation) -> Iterator[Expression]:
        for item in concatenation.items:
            body = self._rules[item.name] if isinstance(item, RuleReference) else item
            if isinstance(item, Concatenation):
                yield from self._flattened(item)
            elif isinstance(body, Concatenation) and len(body.items) <= _SHORT and all(map(_only_letter, body.items)):
                yield from body.items
            else:
                yield body if _only_letter(body) else item


def _written_counts(repeat: Repeat) -> str:
    short = {counts: mark for mark, counts in _REPEATS.items()}
    return short.get((repeat.least, repeat.most)) or f"{{{repeat.least},{'' if repeat.most is None else repeat.most}}}"


def _only_letter(expression: Expression) -> str:
    if not isinstance(expression, Characters) or expression.negated or len(expression.spans) != 1:
        return ""
    [(first, last)] = expression.spans
    return chr(first) if first == last else ""


def _written_characters(characters: Characters) -> str:
    """Every character is written as a number, since regexes give meanings to `[`, `&&` and `--` that GBNF does not."""
    if letter := _only_letter(characters):
        return literal(letter)
    if characters.negated and not characters.spans:
        return "/(?s:.)/"
    spans = "".join(f"\\x{{{first:x}}}-\\x{{{last:x}}}" for first, last in characters.spans)
    return f"/[{'^' if characters.negated else ''}{spans}]/"
