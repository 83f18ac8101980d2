"""GBNF, llama.cpp's grammar notation, as the Lark that llguidance reads.

llguidance's own converter garbles \\u escapes, leaves the newline out of `.`, and takes quadratic time.
"""

from __future__ import annotations

import json
import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from trimtab.errors import brief

_SPACE = r"(?:\s|\#[^\r\n]*+)*+"
_HEAD = re.compile(rf"{_SPACE}([\w-]++)\s*+::=")
_ITEM = re.compile(
    rf"""{_SPACE}(
        [\w-]++ | [()|*+?.] | "(?:\\.|[^"\\])*+" | \[(?:\\.|[^\]\\])*+\] | <[^<>\s]++>
        | \{{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\}} | \Z
    )""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"[\w-]+")
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-^'}


def is_gbnf(text: str) -> bool:
    return _HEAD.match(text) is not None


def literal(text: str) -> str:
    """`text` as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def to_lark(text: str) -> str:
    """Raises ValueError. Rules that need no recursion become terminals, which llguidance matches far faster."""
    rules = _rules(text)
    uses = {name: set(filter(_NAME.fullmatch, items)) for name, items in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the rule {brief(min(missing))} is not defined")
    regular, sorter = set(), TopologicalSorter(uses)
    with suppress(CycleError):  # It still yields all that depends on no cycle.
        sorter.prepare()
    while ready := [name for name in sorter.get_ready() if not any(item[0] == "<" for item in rules[name])]:
        regular.update(ready)
        sorter.done(*ready)
    names = {name: f"{'T' if name in regular else 'r'}{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(names.get(item) or _lark(item) for item in rules[name])}" for name in rules]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(text: str) -> dict[str, list[str]]:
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
    for name, items in rules.items():
        if items.count("(") != items.count(")"):
            raise ValueError(f"the rule {brief(name)} has an unmatched parenthesis")
    return rules


def _lark(item: str) -> str:
    if item[0] == '"':
        return literal("".join(map(_unescaped, _CHARACTER.findall(item[1:-1]))))
    if item[0] == "[":
        return _character_class(item[1:-1])
    return "/(?s:.)/" if item == "." else "".join(item.split())


def _character_class(body: str) -> str:
    """Every character is written as a number, since regexes give meanings to `[`, `&&` and `--` that GBNF does not."""
    left, spans = _CHARACTER.findall(body.removeprefix("^"))[::-1], []
    while left:
        ends = [left.pop() for _ in range(3 if len(left) > 2 and left[-2] == "-" else 1)][::2]
        spans.append("-".join(f"\\x{{{ord(_unescaped(end)):x}}}" for end in ends))
    return f"/[{'^' * body.startswith('^')}{''.join(spans)}]/"


def _unescaped(character: str) -> str:
    if len(character) > 2:
        return chr(min(int(character[2:], 16), 0x110000))  # chr refuses that with a ValueError.
    if len(character) == 2 and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not one of GBNF's escapes")
    return _ESCAPES[character[1]] if len(character) == 2 else character
