"""Arguments that a model writes one by one, in tags or as keywords, streamed out as a JSON object."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from trimtab.text.formats.description import ArgumentLayout, CallFormat
from trimtab.text.formats.parameters import JSON_TYPES, Schema, alternatives, is_bare_string, json_openings, keywords_of
from trimtab.text.replies.cursor import Parsing, TextCursor, atoms_of
from trimtab.text.replies.literals import parse_literal, read_literal, to_json
from trimtab.text.stops import Patterns


class ArgumentReader:
    """Reads one call's arguments. `emit` is given each piece of their JSON."""

    def __init__(self, cursor: TextCursor, form: CallFormat, schema: Schema, emit: Callable[[str], None]) -> None:
        self._cursor = cursor
        self._form = form
        self._schema = schema
        self._emit = emit

    def read(self) -> Parsing[bool]:
        """Returns whether they were complete."""
        cursor = self._cursor
        form = self._form
        self._emit("{")
        comma = ""
        while not (yield from self._at_end()):
            yield from cursor.take(form.argument_separator)
            for argument in filter(None, (form.string_argument, form.argument)):
                layout = ArgumentLayout.of(argument)
                if (key := (yield from self._read_key(layout))) is not None:
                    break
            else:
                return False
            self._emit(f"{comma}{to_json(key)}: ")
            comma = ", "
            if not (yield from self._read_value(key, layout, marked_as_string=argument == form.string_argument)):
                return False
        self._emit("}")
        return True

    def _at_end(self) -> Parsing[bool]:
        start = self._cursor.position
        found = yield from self._cursor.take(atoms_of(self._form.tail)[0])
        self._cursor.position = start
        return found

    def _read_key(self, layout: ArgumentLayout) -> Parsing[str | None]:
        cursor = self._cursor
        start = cursor.position
        if (yield from cursor.take(layout.before_key)):
            delimiter = re.escape(layout.before_value.lstrip()[0])
            key = yield from cursor.take_while(re.compile(f"[^{delimiter}]*"))
            if (yield from cursor.take(layout.before_value)):
                return key.strip()
        cursor.position = start
        return None

    def _read_value(self, key: str, layout: ArgumentLayout, *, marked_as_string: bool) -> Parsing[bool]:
        cursor = self._cursor
        quote = self._form.quote
        if quote:
            return (yield from self._read_quoted(quote)) and (yield from cursor.take(layout.after_value))

        # The blanks that the format puts around a value are no part of it, and the model may leave them out.
        as_in_format = yield from cursor.take_exactly(layout.before_value[len(layout.before_value.rstrip()) :])
        tag = layout.after_value.strip()
        begins_line = as_in_format and layout.after_value.startswith("\n")
        options = self._options(key)
        if marked_as_string:
            options = [option for option in options if option.get("type") == "string"] or [{"type": "string"}]
        elif self._form.string_argument:
            options = [{"type": "object"}]  # Any JSON.
        closers = Patterns([layout.after_value.rstrip()] if begins_line else [layout.after_value.rstrip(), tag])
        if options and all(map(is_bare_string, options)):
            return (yield from self._stream_string(partial(self._stream_to_closer, closers, tag)))
        pieces = [(yield from self._take_json(options))]
        if not (yield from self._stream_to_closer(closers, tag, pieces.append)):
            return False
        self._emit(_typed("".join(pieces), options))
        return True

    def _take_json(self, options: Sequence[Schema]) -> Parsing[str]:
        """The text of a value that can only be JSON, whose strings may hold anything. Else nothing."""
        cursor = self._cursor
        cursor.commit()
        may_be_bare = not options or any(is_bare_string(option) or not keywords_of(option) for option in options)
        if may_be_bare and (yield from cursor.peek()) not in tuple(json_openings(options)):
            return ""
        if (yield from read_literal(cursor, '"')) is None:
            cursor.position = 0
        return cursor.commit()

    def _stream_to_closer(self, closers: Patterns[str], tag: str, emit: Callable[[str], None]) -> Parsing[bool]:
        """A closing tag is part of the value, unless another argument or the end of the call follows it."""
        cursor = self._cursor
        cursor.commit()
        if (yield from self._take_closer(tag)):  # An empty value need not have a line of its own.
            return True
        while closer := (yield from cursor.stream_until(closers, emit)):
            if (yield from self._take_closer(closer)):
                return True
            cursor.position += 1
            emit(cursor.commit())
        return False

    def _take_closer(self, closer: str) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.take_exactly(closer)):
            *next_arguments, tail = self._form.after_argument
            for following in (*next_arguments, atoms_of(tail)[0]):
                if (yield from cursor.take(following, or_end=True)):
                    cursor.position = len(closer)
                    return True
        cursor.position = 0
        return False

    def _read_quoted(self, quote: str) -> Parsing[bool]:
        if len(quote) > 1 and (yield from self._cursor.take(quote)):
            return (yield from self._stream_string(partial(self._stream_to_quote, quote)))
        value = yield from read_literal(self._cursor, quote)
        self._emit(value or "")
        return value is not None

    def _stream_to_quote(self, quote: str, emit: Callable[[str], None]) -> Parsing[bool]:
        yield from self._cursor.stream_until(Patterns([quote]), emit)
        return (yield from self._cursor.take_exactly(quote))

    def _stream_string(self, stream: Callable[[Callable[[str], None]], Parsing[bool]]) -> Parsing[bool]:
        self._emit('"')
        if not (yield from stream(lambda text: self._emit(to_json(text)[1:-1]))):
            return False
        self._emit('"')
        return True

    def _options(self, key: str) -> list[Schema]:
        """What the schema allows for this argument."""
        found = []
        for root in alternatives(self._schema, self._schema):
            properties = root.get("properties")
            if isinstance(properties, Mapping) and key in properties:
                found += alternatives(properties[key], self._schema)
        return found


def _typed(text: str, options: Sequence[Schema]) -> str:
    """A bare value as JSON: a string where the schema takes it for one, and else what the text spells."""
    spelt = parse_literal(text)  # Templates print values as JSON, or as Python does.
    if spelt is None:
        return to_json(text)
    value = json.loads(spelt)
    strings = [option for option in options if option.get("type") == "string"]
    if isinstance(value, str):
        is_quoted = not strings or not all(map(is_bare_string, strings))
        return spelt if is_quoted else to_json(text)
    kind = JSON_TYPES[type(value)]
    if kind in ("null", "array", "object") and any(option.get("type") == kind for option in options):
        return spelt
    is_string = any(not isinstance(option.get("enum"), list) or text in option["enum"] for option in strings)
    return to_json(text) if is_string else spelt
