"""A schema's regular expressions, which are JavaScript's, for llguidance and for the `regex` module."""

from __future__ import annotations

import re
import string
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import regex

_ESCAPE = r"\\(?:[pPux]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|k<\w+>|[1-9][0-9]*|.)"
_CLASS_ITEM = re.compile(rf"\[:\^?[a-z]+:\]|{_ESCAPE}|[^\]]", re.DOTALL)
_GROUP = r"\((?:\?(?:<?[=!]|P?<\w+>|[a-zA-Z-]*:))?"
_REPEAT = r"\{[0-9]+(?:,[0-9]*)?\}"
_TOKEN = re.compile(rf"\[(?:{_CLASS_ITEM.pattern})*+\]?|{_ESCAPE}|{_GROUP}|{_REPEAT}|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_CAPTURING = re.compile(r"\((?:\?P?<\w+>)?")
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")

ANY_CHARACTER = r"[\s\S]"
_EMPTY = "(?:)"
_RESPELT = {"{": r"\{", "}": r"\}", "]": r"\]", r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": ANY_CHARACTER}
_SETS = "dDwWsSpP"  # The escapes that stand for many characters.
# In JavaScript `$` takes no newline before it, and \d and \w are ASCII.
_FOR_PYTHON = {"$": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)"}
_ASCII_SETS = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}

_MATCH_SECONDS = 0.25  # Backtracking can take for ever, and it runs on the engine's thread.
_MOST_REPAIRED = 256  # Characters. Each costs a match for every letter that the text has.
_MOST_UNROLLED = 100_000  # The `regex` module writes out each repeat's least count.


class Pattern:
    def __init__(self, source: str) -> None:
        self._tokens = [_respelt(token) for token in _TOKEN.findall(source)]

    def for_grammar(self, *, inner_anchors: bool = True) -> tuple[list[str], bool]:
        """Patterns without look-around that all match whatever this does, and whether they match nothing more."""
        tokens = self._tokens
        conditions = []
        if "|" not in _outside_groups(tokens):
            while tokens[:2] == ["^", "(?="]:  # As in ^(?=.*\d)…, which is one more pattern for the same string.
                end = _group_end(tokens, 1)
                conditions.append(["^", "(?:", *tokens[2:end]])
                tokens = ["^", *tokens[end:]]
        exact = [tokens, *conditions]
        widened = [_widened(each, inner_anchors, self._groups) for each in exact]
        return ["".join(each) for each in widened], widened == exact

    @cached_property
    def _groups(self) -> dict[str, list[str]]:
        """The tokens inside each group that a back-reference names, by that back-reference."""
        tokens = self._tokens
        starts = [index for index, token in enumerate(tokens) if _CAPTURING.fullmatch(token)]
        references = {token for token in tokens if _BACK_REFERENCE.match(token)}
        groups = {}
        for number, start in enumerate(starts, 1):
            for reference in references & {f"\\{number}", "\\k" + tokens[start].lstrip("(?P")}:
                groups[reference] = tokens[start + 1 : _group_end(tokens, start) - 1]
        return groups

    @cached_property
    def compiled(self) -> regex.Pattern[str]:
        """Raises ValueError."""
        if _unrolled_size(self._tokens) > _MOST_UNROLLED:
            raise ValueError("repeats too much to be checked")
        try:
            return regex.compile("".join(map(_for_python, self._tokens)), regex.V1)
        except (regex.error, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {getattr(error, 'msg', 'it nests too deeply')}") from None

    def matches(self, text: str) -> bool:
        """Raises TimeoutError."""
        return self.compiled.search(text, timeout=_MATCH_SECONDS) is not None

    def repaired(self, text: str) -> str | None:
        """The longest start of a text that could yet match, and then what a back-reference dictates; if any does."""
        if not self._groups:
            return None
        length = bisect_left(range(1, len(text) + 1), True, key=lambda length: not self._may_begin_with(text[:length]))
        repaired = text[:length]
        letters = {*repaired, *"".join(self._tokens)}
        while len(repaired) < _MOST_REPAIRED and not self.matches(repaired):
            possible = [letter for letter in letters if self._may_begin_with(repaired + letter)]
            if len(possible) != 1:
                break
            repaired += possible[0]
        return repaired

    def _may_begin_with(self, text: str) -> bool:
        return self.compiled.search(text, partial=True, timeout=_MATCH_SECONDS) is not None

    def matches_only(self, texts: Collection[str]) -> bool:
        """Whether it matches no other text. Any other is a prefix of one of these, or leaves one at some character."""
        prefixes = {text[:length] for text in texts for length in range(len(text) + 1)}
        alphabet = {*string.printable, "é", *"".join(self._tokens)}
        departures = (prefix + letter for prefix in prefixes for letter in alphabet if prefix + letter not in prefixes)
        if any(map(self._may_begin_with, departures)):
            return False
        return not any(self.matches(prefix) for prefix in prefixes if prefix not in texts)


def other_than(texts: Iterable[str]) -> str:
    """A pattern for every string but these."""
    excluded = set(texts)
    following: dict[str, set[str]] = {"": set()}
    for text in excluded:
        for length, letter in enumerate(text):
            following[text[:length]].add(letter)
            following.setdefault(text[: length + 1], set())
    options = []
    for prefix, letters in sorted(following.items()):
        departure = f"[^{_literal(sorted(letters))}]" if letters else ANY_CHARACTER
        options.append(f"{_literal(prefix)}(?:{departure}{ANY_CHARACTER}*){'' if prefix in excluded else '?'}")
    return f"^(?:{'|'.join(options)})$"


def _literal(letters: Iterable[str]) -> str:
    """In a form that has the same meaning in every dialect, inside a class or outside."""
    return "".join(
        letter if letter.isalnum() or not letter.isascii() else f"\\x{ord(letter):02x}" for letter in letters
    )


def _respelt(token: str) -> str:
    """JavaScript lets much stand for itself that other dialects refuse or give a meaning."""
    if token in _RESPELT:
        return _RESPELT[token]
    if token.startswith("[") and token.endswith("]"):
        return _respelt_class(token[1:-1])
    return _respelt_escape(token) if token.startswith("\\") and len(token) > 1 else token


def _respelt_escape(escape: str) -> str:
    if re.fullmatch(r"\\[ux]\{[0-9a-fA-F]{1,6}\}", escape):
        return f"\\U{int(escape[3:-1], 16):08x}"
    if escape[1] == "c" and len(escape) == 3:
        return _literal(chr(ord(escape[2]) % 32))
    if escape == r"\0":
        return r"\x00"
    return escape if escape[1].isascii() and escape[1].isalnum() else _literal(escape[1])


def _respelt_class(body: str) -> str:
    items = _CLASS_ITEM.findall(body.removeprefix("^"))
    if not items:
        return r"[^\s\S]"
    spans = []
    index = 0
    while index < len(items):
        ends = items[index : index + 3 : 2]
        is_range = len(ends) == 2 and items[index + 1] == "-" and not any(map(_is_set, ends))
        spans.append("-".join(map(_respelt_member, ends if is_range else ends[:1])))
        index += 3 if is_range else 1
    return f"[{'^' if body.startswith('^') else ''}{''.join(spans)}]"


def _is_set(item: str) -> bool:
    return len(item) > 1 and (item[0] == "[" or item[1] in _SETS)


def _respelt_member(item: str) -> str:
    if item == r"\b":
        return r"\x08"
    if len(item) == 1:
        return _literal(item)
    return _respelt_escape(item) if item.startswith("\\") else item


def _for_python(token: str) -> str:
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    return _FOR_PYTHON.get(token) or re.sub(r"\\[dDwW]", lambda found: _ASCII_SETS[found[0]], token)


def _group_end(tokens: list[str], start: int) -> int:
    """The index after the parenthesis that closes the one at `start`."""
    depth = 0
    for index in range(start, len(tokens)):
        if tokens[index].startswith("("):
            depth += 1
        elif tokens[index] == ")":
            depth -= 1
        if depth == 0:
            return index + 1
    return len(tokens)


def _outside_groups(tokens: list[str]) -> list[str]:
    outside = []
    index = 0
    while index < len(tokens):
        outside.append(tokens[index])
        index = _group_end(tokens, index) if tokens[index].startswith("(") else index + 1
    return outside


def _widened(tokens: list[str], inner_anchors: bool, groups: Mapping[str, list[str]]) -> list[str]:
    """Without what llguidance cannot compile. Each change can only add matches."""
    kept = []
    index = 0
    while index < len(tokens):
        token = tokens[index]
        is_inner_anchor = token in ("^", "$") and 0 < index < len(tokens) - 1
        if token in _LOOK_AROUND or token in (r"\b", r"\B") or (is_inner_anchor and not inner_anchors):
            kept.append(_EMPTY)
        elif token in groups:  # What it repeats matches the group, wherever that stood.
            inside = ["(?:" if _CAPTURING.fullmatch(each) else each for each in groups[token]]
            kept += _widened(["(?:", *inside, ")"], False, {})
        elif _BACK_REFERENCE.match(token):
            kept.append(f"(?:{ANY_CHARACTER}*)")
        else:
            kept.append(token)
        index = _group_end(tokens, index) if token in _LOOK_AROUND else index + 1
    return kept


def _unrolled_size(tokens: list[str]) -> int:
    groups = [[0]]  # For each open group, the sizes of its items so far.
    for token in tokens:
        if token.startswith("("):
            groups.append([0])
        elif token == ")" and len(groups) > 1:
            size = sum(groups.pop())
            groups[-1].append(size)
        elif token.startswith("{") or token == "+":
            least = 1 if token == "+" else int(token[1:-1].partition(",")[0][:12])
            groups[-1][-1] = min(groups[-1][-1] * (least + 1), _MOST_UNROLLED + 1)
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))
