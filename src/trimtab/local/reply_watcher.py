"""Finding the JSON in a reply, as its answer or as a call's arguments in any family's form, and watching that."""

from __future__ import annotations

import codecs
from bisect import bisect_right
from typing import TYPE_CHECKING, NamedTuple

from trimtab.constraints.schemas.watching import JsonWatcher, Violation, Watchlist
from trimtab.text.replies.parser import AnswerText, ReplyParser, ReplyPart
from trimtab.text.tools import CallDelta

if TYPE_CHECKING:
    from trimtab.constraints.schemas.checks import Checks


class _JsonPiece(NamedTuple):
    """Some of the JSON, and where in the reply it came from. Both are in bytes."""

    json_start: int
    start: int
    end: int
    verbatim: bool  # If not, the parser made it of other text, such as a tag.


class ReplyWatcher:
    """Its violations, and `held_from`, count bytes of the reply. Without a `parser`, the whole reply is the answer."""

    def __init__(self, watchlist: Watchlist, parser: ReplyParser | None, before: bytes) -> None:
        """`before` is the reply so far, which no check has a say in."""
        self._watchlist = watchlist
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._reply = bytearray()
        self._accounted = 0  # How much of the reply has gone into pieces. The parser may sit on a whole value.
        self._in_call = False
        self._begin(watchlist.answer)
        self.feed(before, trusted=True)
        self._accounted = len(before)

    def _begin(self, checks: Checks | None) -> None:
        self._json = JsonWatcher(checks) if checks else None
        self._pieces: list[_JsonPiece] = []

    @property
    def held_from(self) -> int | None:
        """Where the text begins that may yet be taken back."""
        if self._json is None or self._json.finished:
            return None
        if self._json.held_from is not None:
            return self._start_in_reply(self._json.held_from)
        return self._accounted if self._accounted < len(self._reply) else None

    def feed(self, data: bytes, *, final: bool = False, trusted: bool = False) -> Violation | None:
        """`trusted` text has passed before, and is not checked. After a violation, this watcher is of no more use."""
        self._reply += data
        for part in self._parts(self._decoder.decode(data), final):
            if isinstance(part, CallDelta) and part.name is not None:
                self._in_call = True
                self._accounted = max(self._accounted, len(self._reply) - len(data))
                self._begin(self._watchlist.tools.get(part.name))
            if violation := self._add(self._json_in(part), trusted):
                return violation
        if final and self._json and (violation := self._json.feed(b"", final=True)):
            return self._in_reply(violation)
        return None

    def _parts(self, text: str, final: bool) -> list[ReplyPart]:
        if self._parser is None:
            return [AnswerText(text, 0)]
        return self._parser.feed(text) + (self._parser.finish() if final else [])

    def _json_in(self, part: ReplyPart) -> str:
        if isinstance(part, CallDelta):
            return part.arguments
        return part.text if isinstance(part, AnswerText) and not self._in_call else ""

    def _add(self, text: str, trusted: bool) -> Violation | None:
        if self._json is None or not text:
            return None
        data = text.encode()
        found = self._reply.find(data, self._accounted)
        if found < 0:
            piece = _JsonPiece(self._json.length, self._accounted, len(self._reply), verbatim=False)
        else:
            piece = _JsonPiece(self._json.length, found, found + len(data), verbatim=True)
        self._pieces.append(piece)
        self._accounted = piece.end
        violation = self._json.feed(data, trusted=trusted)
        return self._in_reply(violation) if violation else None

    def _piece_at(self, offset: int) -> _JsonPiece:
        return self._pieces[bisect_right(self._pieces, offset, key=lambda piece: piece.json_start) - 1]

    def _start_in_reply(self, offset: int) -> int:
        piece = self._piece_at(offset)
        return piece.start + offset - piece.json_start if piece.verbatim else piece.start

    def _in_reply(self, violation: Violation) -> Violation:
        last = self._piece_at(violation.end - 1)
        return Violation(
            violation.description,
            start=self._start_in_reply(violation.start),
            end=last.start + violation.end - last.json_start if last.verbatim else last.end,
            retry_from=list(map(self._start_in_reply, violation.retry_from)),
            repair=violation.repair if self._piece_at(violation.start).verbatim else b"",
        )
