"""Reading tool calls, in any form that a `CallFormat` describes."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trimtab.text.formats.description import MARKER, PLACEHOLDER, CallFormat, ChatFormat
from trimtab.text.formats.known import forms_read
from trimtab.text.replies.arguments import ArgumentReader
from trimtab.text.replies.cursor import BLANKS, Parsing, TextCursor
from trimtab.text.replies.literals import read_object, to_json
from trimtab.text.tools import CallDelta, Toolset

_NAME = re.compile(r"[\w.:-]*")
_ID = re.compile(r"[\w-]*")
_WRAPPER_KEYS = ("name", "type", "arguments", "parameters", "id")
_BETWEEN_CALLS = (",", ";", "]", "</tool_call>")


@dataclass
class CallOpening:
    """The model has begun a call, and a grammar can take over from here."""

    form: CallFormat
    name: str | None  # The tool, if the text has come as far as its arguments. Else it has come past the opener.
    written: str  # What the model has written beyond that point.


class CallReader:
    """Given `fault_of`, it streams a call only while that is `enforced` by a grammar. Any other is `held` until whole.

    If that one is malformed or has a fault, it has `failed`, and nothing more is read.
    """

    def __init__(
        self, cursor: TextCursor, chat_format: ChatFormat, toolset: Toolset, emit: Callable[[CallDelta], None]
    ) -> None:
        self.count = 0
        self.cut_short = False  # A call has begun and is not complete.
        self.done = False  # The one call allowed is complete.
        self.opening: CallOpening | None = None  # Until someone takes it.
        self.fault_of: Callable[[str, str], str | None] | None = None  # Of a tool's name and its arguments.
        self.enforced = False
        self.held: list[CallDelta] = []
        self.failed = False
        self.forms = forms_read(chat_format)
        self._own_forms = chat_format.calls
        self._cursor = cursor
        self._functions = toolset.functions
        self._parallel = toolset.parallel
        self._emit = emit

    def read(self, *, at_start: bool) -> Parsing[bool]:
        """Read the calls that begin here, if any do. `at_start` is whether no text of the answer has come before."""
        cursor = self._cursor
        start = cursor.position
        forms = [form for form in self.forms if at_start or not form.starts_reply]
        yield from self._note_opener()
        # A call in its form's own words can stream. One with its keys in another order must be whole first.
        for read_call in (self._read_call, self._read_whole_call):
            for form in forms:
                if (yield from cursor.take(form.open)) and (yield from read_call(form)):
                    yield from self._read_further_calls(form)
                    return True
                cursor.position = start
        self.cut_short = self.cut_short or (yield from self._ends_in_head(forms))
        return False

    def drop_held(self) -> None:
        self.held.clear()
        self.count -= 1
        self.cut_short = self.failed = False
        self.opening = None

    def _note_opener(self) -> Parsing[None]:
        start = self._cursor.position
        for form in self._own_forms:
            if form.opener and (yield from self._cursor.take(form.opener)):
                self._note_opening(form, None)
                self._cursor.position = start
                return

    def _note_opening(self, form: CallFormat, name: str | None) -> None:
        if self.opening is None:
            self.opening = CallOpening(form, name, self._cursor.unread)

    def _ends_in_head(self, forms: Sequence[CallFormat]) -> Parsing[bool]:
        """Whether the text ends after an opener, before it is known which tool is called."""
        cursor = self._cursor
        start = cursor.position
        for form in forms:
            if cursor.ended and form.opener and (yield from cursor.take(form.opener)):
                cursor.position = start
                cut = yield from cursor.take(form.open + PLACEHOLDER.split(form.head)[0], or_end=True)
                yield from cursor.take_while(_NAME)
                rest = PLACEHOLDER.sub("", form.head.partition("{name}")[2])
                cut = cut and (yield from cursor.take(rest, or_end=True)) and not cursor.unread.strip()
                cursor.position = start
                if cut:
                    return True
        return False

    def _read_further_calls(self, form: CallFormat) -> Parsing[None]:
        while not (self.done or self.cut_short):
            yield from self._skip_closers(form)
            if not ((yield from self._read_call(form)) or (yield from self._read_whole_call(form))):
                self._cursor.position = 0
                return

    def _skip_closers(self, form: CallFormat) -> Parsing[None]:
        """Models leave out closing markers, and add stray ones."""
        cursor = self._cursor
        tail = PLACEHOLDER.sub("", form.tail)
        if form.before_wrapper is not None:
            tail = tail.partition("}")[2]
        closers = [tail, form.separator or "", form.close, *MARKER.findall(tail + form.close), *_BETWEEN_CALLS]
        while True:
            yield from cursor.take_while(BLANKS)
            cursor.commit()
            for closer in closers:
                yield from cursor.take(closer, or_end=True)
                if cursor.position:
                    break
            else:
                return

    def _read_call(self, form: CallFormat) -> Parsing[bool]:
        """Returns False, with the cursor where it was, if no call begins here."""
        cursor = self._cursor
        start = cursor.position
        name = yield from self._read_head(form)
        if name is not None:
            self._note_opening(form, name)
        if name is not None and form.argument is None:
            yield from cursor.take_while(BLANKS)
            if (yield from cursor.peek()) != "{":
                name = None
        if name is None:
            cursor.position = start
            return False

        cursor.commit()
        self._begin(name)
        if form.argument is None:
            complete = yield from read_object(cursor, lambda: self._add_arguments(cursor.commit()))
        else:
            schema = self._functions[name].get("parameters", {})
            complete = yield from ArgumentReader(cursor, form, schema, self._add_arguments).read()
        yield from self._end(complete=complete)
        if complete and form.before_wrapper is not None:
            yield from read_object(cursor, depth=1)  # It may have further keys, such as an id.
        cursor.commit()
        return True

    def _read_head(self, form: CallFormat) -> Parsing[str | None]:
        """Everything before the arguments. Returns the tool's name."""
        cursor = self._cursor
        name = None
        parts = PLACEHOLDER.split(form.head)
        for index, part in enumerate(parts):
            if part == "{name}":
                yield from cursor.take_while(BLANKS)
                word = yield from cursor.take_while(_NAME)
                # A sign that ends the name, as in "weather:0", may also stand inside one.
                name = word.rpartition(parts[index + 1][0])[0] if parts[index + 1][:1] in (":", ".", "-") else word
                cursor.position -= len(word) - len(name)
                if name not in self._functions:
                    return None
            elif index % 2:
                yield from cursor.take_while(_ID)
            elif not (yield from cursor.take(part)):
                return None
        return name

    def _read_whole_call(self, form: CallFormat) -> Parsing[bool]:
        """A JSON call with its keys in another order, with a string for arguments, or with none."""
        cursor = self._cursor
        start = cursor.position
        if form.before_wrapper is not None and (yield from cursor.take(form.before_wrapper)):
            wrapper_start = cursor.position
            for key in _WRAPPER_KEYS:
                if (yield from cursor.take(f'{{"{key}"')):
                    cursor.position = wrapper_start
                    yield from read_object(cursor)
                    if (yield from self._accept_whole(cursor.text[wrapper_start : cursor.position], form)):
                        cursor.commit()
                        return True
                    break
        cursor.position = start
        return False

    def _accept_whole(self, source: str, form: CallFormat) -> Parsing[bool]:
        try:
            call = json.loads(source)
            # Without a marker, an object that merely has a name is no call.
            arguments = call.get("arguments", call.get("parameters", {} if form.opener else None))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            text = to_json(arguments)
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        if not isinstance(name, str) or name not in self._functions or not isinstance(arguments, dict):
            return False
        self._begin(name)
        self._add_arguments(text)
        yield from self._end(complete=True)
        return True

    def _begin(self, name: str) -> None:
        # Nine letters and digits, since Mistral's templates refuse any other id.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        self._add(CallDelta(self.count, "", call_id, name))
        self.count += 1
        self.cut_short = True

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add(CallDelta(self.count - 1, text))

    def _add(self, piece: CallDelta) -> None:
        self.held.append(piece)
        if self.enforced or self.fault_of is None:
            self._release()

    def _release(self) -> None:
        for piece in self.held:
            self._emit(piece)
        self.held.clear()

    def _end(self, *, complete: bool) -> Parsing[None]:
        if self.held and self.fault_of and not self._cursor.ended:
            name = self.held[0].name or ""
            self.failed = not complete or bool(self.fault_of(name, "".join(piece.arguments for piece in self.held)))
        while self.failed:
            yield
        self._release()
        self.cut_short = not complete
        self.done = not (complete and self._parallel)
