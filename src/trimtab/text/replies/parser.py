"""Splitting a reply into reasoning, answer and tool calls, however its text is cut into pieces."""

from __future__ import annotations

import re
from typing import NamedTuple, TypeAlias

from trimtab.text.formats.description import MARKER, ChatFormat
from trimtab.text.replies.calls import CallOpening, CallReader
from trimtab.text.replies.cursor import BLANKS, Parsing, TextCursor
from trimtab.text.stops import Patterns
from trimtab.text.tools import CallDelta, Toolset


class ReasoningPart(NamedTuple):
    text: str


class AnswerText(NamedTuple):
    text: str
    end: int  # How many characters of the reply come up to its end.


ReplyPart: TypeAlias = ReasoningPart | AnswerText | CallDelta


class ReplyParser:
    """Feed text in, and get back its parts. Whatever turns out to be neither markup nor a call is the answer.

    `constrained` is whether a grammar dictates the answer, which is then passed on whole: with its blanks, and with
    whatever in it looks like markup or a call.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        toolset: Toolset | None = None,
        *,
        in_reasoning: bool = False,
        constrained: bool = False,
    ) -> None:
        self.in_reasoning = in_reasoning
        self.call_ended_reasoning = False
        self.may_reason = chat_format.reasoning is not None
        self._format = chat_format
        self._constrained = constrained
        self._cursor = TextCursor()
        self._parts: list[ReplyPart] = []
        self.calls = CallReader(self._cursor, chat_format, toolset, self._parts.append) if toolset else None
        self._cut_off = False

        # A model may call a tool without closing its reasoning first.
        own_forms = chat_format.calls if toolset and not constrained else ()
        self._openers = [form.opener for form in own_forms if MARKER.fullmatch(form.opener)]
        forms = self.calls.forms if self.calls else ()
        leads = [*chat_format.all_markup, *(form.open + form.head for form in forms if not form.starts_reply)]
        first_characters = "".join({re.escape(lead.lstrip()[0]) for lead in leads})
        self._ordinary = re.compile(f"[^{first_characters}]*" if leads and not constrained else "(?s).*")
        self._parsing = self._read()

    @property
    def settled(self) -> int:
        """How many characters are past doubt. The others are held, since they may begin a marker or a call."""
        return self._cursor.committed

    @property
    def call_cut_short(self) -> bool:
        return self.calls is not None and self.calls.cut_short

    @property
    def done(self) -> bool:
        """Whether nothing more can belong to the reply, as after the one call that is allowed."""
        return self.calls is not None and self.calls.done

    def take_opening(self) -> CallOpening | None:
        """The call that has opened since this was last asked."""
        if self.calls is None:
            return None
        opening = self.calls.opening
        self.calls.opening = None
        return opening

    def drop_held_call(self) -> None:
        """Forget it, and whatever has come after it. The next text is read as the start of an answer."""
        assert self.calls is not None
        self.calls.drop_held()
        self._cursor.position = len(self._cursor.text)
        self._cursor.commit()
        self._parsing = self._read()

    def feed(self, text: str) -> list[ReplyPart]:
        self._cursor.text += text
        if self.calls and self.calls.opening:
            self.calls.opening.written += text
        next(self._parsing, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, *, cut_off: bool = False) -> list[ReplyPart]:
        """What was held. In a reply that was `cut_off`, the start of a header is taken for that header."""
        self._cursor.ended = True
        self._cut_off = cut_off
        return self.feed("")

    def _read(self) -> Parsing[None]:
        cursor = self._cursor
        at_start = True  # Of the reply, or of what follows reasoning, markup or calls.
        while (yield from cursor.peek()) and not self.done:
            if self.in_reasoning:
                yield from self._read_reasoning()
            elif at_start and (yield from self._take_reasoning_marker()):
                self.in_reasoning = True
            elif (yield from self._take_markup(at_start=at_start)) or (yield from self._take_calls(at_start=at_start)):
                at_start = True
            else:
                at_start = False
                yield from self._read_ordinary_text()

    def _take_reasoning_marker(self) -> Parsing[bool]:
        cursor = self._cursor
        reasoning = self._format.reasoning
        if reasoning is None or not self.may_reason:
            return False
        opens = yield from self._take_header(reasoning.open)
        if opens and self.may_reason:  # It may have been withdrawn while this waited for text.
            cursor.commit()
            return True
        cursor.position = 0
        return False

    def _take_markup(self, *, at_start: bool) -> Parsing[bool]:
        markups = self._format.all_markup
        if at_start and self._format.reasoning and self.may_reason:
            markups += (self._format.reasoning.close,)  # Of reasoning that the prompt has closed already.
        for markup in markups:
            found = yield from (self._take_header(markup) if at_start else self._cursor.take(markup))
            if found and (markup in self._format.all_markup or self.may_reason):
                self._cursor.commit()
                return True
            self._cursor.position = 0
        return False

    def _take_calls(self, *, at_start: bool) -> Parsing[bool]:
        return self.calls is not None and (yield from self.calls.read(at_start=at_start))

    def _take_header(self, header: str) -> Parsing[bool]:
        if (yield from self._cursor.take(header)):
            return True
        return self._cut_off and bool(self._cursor.text.strip()) and (yield from self._cursor.take(header, or_end=True))

    def _read_reasoning(self) -> Parsing[None]:
        cursor = self._cursor
        assert self._format.reasoning is not None
        close = self._format.reasoning.close
        yield from cursor.take_while(BLANKS)
        closer = yield from cursor.stream_until(Patterns([close, *self._openers]), self._add_reasoning)
        if closer is None:
            return
        self.in_reasoning = False
        self.may_reason = not self._constrained
        self.call_ended_reasoning = closer != close
        if self.call_ended_reasoning:
            return
        if self._constrained:  # What shares a token with the marker was not drawn under the constraint.
            cursor.position = len(cursor.text)
        else:
            cursor.position += len(close)
            cursor.commit()
            yield from cursor.take_while(BLANKS)
        cursor.commit()

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(ReasoningPart(text))

    def _read_ordinary_text(self) -> Parsing[None]:
        """The next character, and those after it that can begin nothing."""
        cursor = self._cursor
        cursor.position += 1
        while True:
            cursor.advance(self._ordinary)
            if text := cursor.commit():
                self._parts.append(AnswerText(text, cursor.committed))
            if cursor.text or cursor.ended:
                return
            yield
