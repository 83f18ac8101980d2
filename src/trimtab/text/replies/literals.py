"""Values written as in a program: JSON, Python, or Gemma's JSON with bare keys and a marker for a quote."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Callable

from trimtab.text.replies.cursor import BLANKS, Parsing, TextCursor

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"""[^\s,:()\[\]{}"'<]*""")
_BAD_ESCAPE = re.compile(r"""\\(?:\\|([^'"abfnrtvxuU0]))""")
_BRACKETS = {"[": "[", "(": "[", "{": "{", "]": "]", ")": "]", "}": "}"}


def to_json(value: object) -> str:
    """Raises ValueError for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def read_object(cursor: TextCursor, emit: Callable[[], None] = lambda: None, *, depth: int = 0) -> Parsing[bool]:
    """Go to the end of a JSON object, calling `emit` before each wait. Returns False if the text ends first."""
    in_string = escaped = False
    while True:
        if cursor.position == len(cursor.text):
            emit()
        character = yield from cursor.peek()
        if not character:
            return False
        cursor.position += 1
        if escaped:
            escaped = False
        elif in_string:
            escaped = character == "\\"
            in_string = character != '"'
        elif character == '"':
            in_string = True
        elif character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
            if depth == 0:
                emit()
                return True


def read_literal(cursor: TextCursor, quote: str) -> Parsing[str | None]:
    """One value, as JSON text; or None if it is malformed or cut short."""
    pieces: list[str] = []
    depth = 0
    while depth or not pieces:
        yield from cursor.take_while(BLANKS)
        piece = yield from _read_piece(cursor, quote)
        if piece is None:
            return None
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        pieces.append(piece)
    source = "".join(pieces)
    try:
        value = json.loads(source, parse_constant=int)  # JSON has no NaN, and `int` refuses it.
    except (ValueError, RecursionError):
        return None
    try:
        return to_json(value)
    except ValueError:  # A number past the range of floats, or an escape for half a character.
        return source


def parse_literal(text: str) -> str | None:
    """`read_literal`, for text that is all there and holds nothing else."""
    cursor = TextCursor()
    cursor.text = text
    cursor.ended = True
    try:
        next(read_literal(cursor, '"'))
    except StopIteration as stop:
        return None if cursor.unread.strip() else stop.value
    raise AssertionError("a parser waited for text after the end")


def _read_piece(cursor: TextCursor, quote: str) -> Parsing[str | None]:
    """The next string, word or sign, as JSON spells it."""
    if len(quote) > 1 and (yield from cursor.take_exactly(quote)):
        start = cursor.position
        while not (yield from cursor.take_exactly(quote)):
            if not (yield from cursor.peek()):
                return None
            cursor.position += 1
        return json.dumps(cursor.text[start : cursor.position - len(quote)])
    character = yield from cursor.peek()
    if character in ('"', "'"):
        return (yield from _read_string(cursor, character))
    if character in _BRACKETS or character in (",", ":"):
        cursor.position += 1
        return _BRACKETS.get(character, character)
    word = yield from cursor.take_while(_WORD)
    if (yield from cursor.peek()) == ":":
        return json.dumps(word)
    return _PYTHON_WORDS.get(word, word) or None


def _read_string(cursor: TextCursor, quote: str) -> Parsing[str | None]:
    start = cursor.position
    cursor.position += 1
    while (character := (yield from cursor.peek())) != quote:
        if not character:
            return None
        cursor.position += 1
        if character == "\\" and (yield from cursor.peek()):
            cursor.position += 1
    cursor.position += 1
    source = cursor.text[start : cursor.position]
    try:
        return json.dumps(json.loads(source, strict=False))
    except ValueError:
        pass
    # Python keeps the backslash of an escape that it does not know, but warns of it.
    source = _BAD_ESCAPE.sub(lambda found: "\\" + found[0] if found[1] else found[0], source)
    try:
        return json.dumps(ast.literal_eval(source.replace("\n", "\\n").replace("\r", "\\r")))
    except (ValueError, SyntaxError):
        return None
