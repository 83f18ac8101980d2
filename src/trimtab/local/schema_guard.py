"""Keeping an output to the schema keywords that its grammar leaves out, by drawing a value again when it fails.

The tokens that have been tried form a tree. The token that closed a failed value is banned at its place in the tree,
and the tokens that led to it are discouraged, more so at each failure. So the next try changes where the model was
least sure, no text is tried twice, and a value with few possibilities is searched to the end. The noise stays the
same, so a seed repeats.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from trimtab.constraints.schemas.watching import Violation, Watchlist
from trimtab.errors import BadLogitsError, SamplingError
from trimtab.local.guard import Guard, Held
from trimtab.local.phrases import Phrases
from trimtab.local.reply_watcher import ReplyWatcher
from trimtab.local.transcript import Transcript
from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw

# The bound on work: so many draws, and so many more for each token of the longest text that was reached.
_FREE_DRAWS = 512
_DRAWS_PER_TOKEN = 8
_FIRST_PENALTY = 4.0  # On a token's logit. It doubles with each failure, so that it soon outweighs any bias.
_MOST_DOUBLINGS = 60
_SUGGESTION_BONUS = 1000.0  # It outweighs the model and any bias, until that token too has failed several times.
# After so many failures of one value, go one place further back. Past the last, go further at each failure.
_WIDEN_AFTER = (4, 16, 24, 32)
_REPAIR_EVERY = 4  # Failures of one value. The model has the other tries to itself.


@dataclass
class _TriedPlace:
    """One position after one particular text, with what has been tried there."""

    banned: list[int] = field(default_factory=list)
    failures: Counter[int] = field(default_factory=Counter)
    suggested: int | None = None  # The token that a repair has here.
    following: dict[int, _TriedPlace] = field(default_factory=dict)

    @property
    def edit(self) -> Edit:
        failures = self.failures.items()
        penalties = {token: _FIRST_PENALTY * 2 ** min(count - 1, _MOST_DOUBLINGS) for token, count in failures}
        if self.suggested is not None:
            penalties[self.suggested] = penalties.get(self.suggested, 0) - _SUGGESTION_BONUS
        return Edit("schema_checks", tuple(self.banned), penalties)

    def after(self, token: int) -> _TriedPlace:
        return self.following.setdefault(token, _TriedPlace())


@dataclass
class _HeldToken(Held):
    place: _TriedPlace
    start: int  # Of its bytes in the text.


class SchemaGuard(Guard[_HeldToken]):
    """Holds back the tokens of a value until it has passed. As the one guard, it keeps banned phrases out too."""

    def __init__(self, watchlist: Watchlist, transcript: Transcript) -> None:
        super().__init__(transcript.sampler, transcript.tokens)
        self._plan = transcript.plan
        self._watchlist = watchlist
        self._writer = transcript.writer
        self._phrases = transcript.plan.phrases
        self._before = transcript.text_of(transcript.tokens[transcript.watched_from :])
        self._is_past_reasoning = transcript.watched_from > 0
        self._texts: list[bytes] = []  # Of each token since, released or held.
        self._length = len(self._before)
        self._watcher = self._new_watcher()
        self._place = _TriedPlace()  # Of the next token.
        self._first_logits: Logits | None = None
        self._failures: Counter[int] = Counter()  # By where the value starts.
        self._last_violation = "no token can follow"
        self._draws = 0
        self._longest = 0

    def draw(self, logits: Logits, edits: Sequence[Edit]) -> bool:
        """After a failure, the caller evaluates the last token that is left again, and comes back.

        So a long value's logits need not be kept, and other requests get their turn between tries.
        """
        if self._first_logits is None:
            self._first_logits = logits.copy()  # No token of ours comes before it.
        while not self._try(logits, edits):
            if self._texts:
                return False
            logits = self._first_logits
        return True

    def release(self, *, everything: bool) -> list[Draw]:
        held_from = None if everything else self._held_from()
        return self._let_go(len(self._held) if held_from is None else self._index_at(held_from))

    def _new_watcher(self) -> ReplyWatcher:
        """One that has read all the text so far, in the same pieces as before."""
        parser = self._plan.new_parser()
        if parser and self._is_past_reasoning:
            parser.in_reasoning = False
        watcher = ReplyWatcher(self._watchlist, parser, self._before)
        if parser and self._plan.constrained:
            parser.may_reason = False
        for text in self._texts:
            watcher.feed(text, trusted=True)
        return watcher

    def _recent_text(self, phrases: Phrases) -> bytes:
        return b"".join(self._texts[-phrases.patterns.longest :])

    def _held_from(self) -> int | None:
        starts = [self._watcher.held_from]
        if self._phrases:
            recent = self._recent_text(self._phrases)
            if unsafe := len(recent) - self._phrases.patterns.safe_length(recent):
                starts.append(self._length - unsafe)
        return min((start for start in starts if start is not None), default=None)

    def _index_at(self, offset: int) -> int:
        """Of the held token that has this byte of the reply, or else of the nearest."""
        return max(bisect_right(self._held, offset, key=lambda held: held.start) - 1, 0)

    def _try(self, logits: Logits, edits: Sequence[Edit]) -> bool:
        """Draw a token and hold it; or take tokens back and return False."""
        self._draws += 1
        if self._draws > _FREE_DRAWS + _DRAWS_PER_TOKEN * self._longest:
            raise self._no_way()
        place = self._place
        phrase_ends = sorted(self._phrases.completing(self._recent_text(self._phrases))) if self._phrases else []
        try:
            draw = self._sampler.draw(logits, edits=[*edits, Edit("banned_phrases", phrase_ends), place.edit])
        except SamplingError as error:
            if isinstance(error, BadLogitsError) or not (self._held or self._failures):
                raise
            if not self._held:
                raise self._no_way() from error
            self._retry_from(len(self._held) - 1, banning=self._held[-1])  # It led to a dead end.
            return False
        self._hold(_HeldToken(draw, place, self._length))
        self._place = place.after(draw.token)
        is_end = self._writer.is_end(draw.token) or draw.token in self._plan.tables.stop_tokens
        text = b"" if is_end else self._writer.visible([held.draw.token for held in self._held])[-1]
        self._texts.append(text)
        self._length += len(text)
        self._longest = max(self._longest, len(self._texts))
        if violation := self._watcher.feed(text, final=is_end or self._sampler.finished):
            self._fail(violation)
            return False
        return True

    def _fail(self, violation: Violation) -> None:
        self._last_violation = violation.description
        earlier_failures = self._failures[violation.start]
        self._failures[violation.start] += 1
        reach = bisect_right(_WIDEN_AFTER, earlier_failures) + max(earlier_failures - _WIDEN_AFTER[-1], 0)
        retry_from = violation.retry_from[min(reach, len(violation.retry_from) - 1)]
        if violation.repair and self._failures[violation.start] % _REPAIR_EVERY == 0:
            retry_from = self._suggest(violation.start, violation.repair)
        last = self._index_at(violation.end - 1)
        first = min(self._index_at(retry_from), last)
        for held in self._held[first:last]:
            held.place.failures[held.draw.token] += 1
        self._retry_from(first, banning=self._held[last])

    def _suggest(self, start: int, repair: bytes) -> int:
        """Favour the tokens of a text that has `repair` from this byte on. Returns where that text first differs."""
        base = self._held[0].start
        written = b"".join(self._texts[-len(self._held) :])
        wanted = written[: start - base] + repair
        differences = (index for index, byte in enumerate(wanted) if byte not in written[index : index + 1])
        differs_at = base + next(differences, len(wanted))
        held = self._held[self._index_at(differs_at)]
        place = held.place
        for token in self._plan.tokenizer.encode_exactly(wanted[held.start - base :].decode(errors="ignore")):
            place.suggested = token
            place = place.after(token)
        return differs_at

    def _retry_from(self, index: int, banning: _HeldToken) -> None:
        banning.place.banned.append(banning.draw.token)
        self._place = self._held[index].place
        self._length = self._held[index].start
        del self._texts[index - len(self._held) :]
        self._take_back_to(index)
        self._watcher = self._new_watcher()

    def _no_way(self) -> SamplingError:
        return SamplingError(f"no output was found that satisfies the schema: {self._last_violation}")
