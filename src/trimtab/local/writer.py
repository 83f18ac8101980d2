"""Turning one choice's final tokens into text for the output pipeline."""

from __future__ import annotations

import codecs
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import repeat

from trimtab.constraints.final_check import Acceptor, call_fault
from trimtab.core.events import Cause, Event, Token
from trimtab.core.output import OutputPipeline, needs_acceptor
from trimtab.core.request import Chat
from trimtab.errors import SamplingError
from trimtab.local.plan import Plan
from trimtab.sampling.sampler import Draw
from trimtab.text.replies.calls import CallOpening
from trimtab.text.tokenizer import Tokenizer

_cached_token = lru_cache(maxsize=2**14)(Token)  # A frozen dataclass is slow to make.


def describe(tokenizer: Tokenizer, draw: Draw) -> Token:
    token, scores, trace = draw
    if scores is None and trace is None:
        return _plain(tokenizer, token)
    top = tuple(_scored(tokenizer, *other) for other in scores.top) if scores else ()
    candidates = tuple(_plain(tokenizer, other) for other in trace.tokens) if trace else ()
    logprob = scores.logprob if scores else None
    return Token(token, tokenizer.pieces[token], token in tokenizer.special, logprob, top, trace, candidates)


def _plain(tokenizer: Tokenizer, token: int) -> Token:
    return _cached_token(token, tokenizer.pieces[token], token in tokenizer.special)


def _scored(tokenizer: Tokenizer, token: int, logprob: float) -> Token:
    return Token(token, tokenizer.pieces[token], token in tokenizer.special, logprob)


class Writer:
    """Feed tokens with `write` until `finished`, and take the events from `events`.

    `output` counts the tokens written, less those that only rewrite the healed end of the prompt.
    """

    def __init__(self, plan: Plan, index: int) -> None:
        self.events: list[Event] = []
        self.finished = False
        self._plan = plan
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

        healed = plan.tokenizer.decode(plan.taken_back)
        self._hidden = len(healed.encode())  # Bytes still to come that belong to the prompt.
        acceptor = None
        if plan.answer_grammar and needs_acceptor(plan.knobs):
            acceptor = Acceptor(plan.answer_grammar)
            acceptor.advance(healed)
        self._parser = plan.new_parser()
        self._calls = self._parser.calls if self._parser else None
        if self._calls and plan.tools and plan.optional_calls:
            self._calls.fault_of = partial(call_fault, plan.tools)
        self.output = OutputPipeline(
            index, plan.request, plan.knobs, tools=plan.tools, parser=self._parser, acceptor=acceptor
        )

        # SentencePiece spells a turn's first word with a space that is not part of the message.
        starts_turn = isinstance(plan.request.prompt, Chat) and not plan.request.prompt.continue_final
        self._drops_space = starts_turn and plan.tokenizer.adds_space and not plan.grammar
        # Only an end token or the length can end such a reply, and its text has no say in its draws.
        self.can_lag = self.output.only_passes_on and not (plan.taken_back or plan.tables.stop_tokens)

    @property
    def holds_call(self) -> bool:
        """Whether the model is writing a call that no grammar enforces."""
        return self._calls is not None and bool(self._calls.held) and not self._calls.enforced

    @property
    def call_failed(self) -> bool:
        return self._calls is not None and self._calls.failed

    @property
    def partial_character(self) -> bytes:
        return self._decoder.getstate()[0]

    def is_end(self, token: int) -> bool:
        return token in self._plan.end_tokens and not self._plan.knobs.ignore_eos

    def visible(self, tokens: Sequence[int]) -> list[bytes]:
        """The bytes that each token would add, if these were written next."""
        plan = self._plan
        hidden = self._hidden
        texts = []
        for token in tokens:
            piece = plan.tokenizer.pieces[token]
            skipped = plan.knobs.skip_special_tokens and token in plan.tokenizer.special and token not in plan.markup
            texts.append(b"" if skipped or self.is_end(token) else piece[hidden:])
            hidden = max(hidden - len(piece), 0)
        return texts

    def begin_answer(self, *, enforces_calls: bool) -> None:
        """What a constraint dictates from here on is the answer, whatever it looks like."""
        if self._calls:
            self._calls.enforced = enforces_calls
        if self._parser and self._plan.constrained:
            self._parser.may_reason = False
            self._decoder.reset()  # Part of a character that came with the closing marker.

    def take_call_opening(self) -> CallOpening | None:
        return self._parser.take_opening() if self._parser else None

    def drop_held_call(self) -> str:
        """Returns the name of its tool."""
        assert self._parser and self._calls
        name = self._calls.held[0].name or ""
        self._parser.drop_held_call()
        self._decoder.reset()
        return name

    def write(self, draw: Draw, *, silent: bool = False) -> None:
        """A `silent` token is counted and reported, but adds no text."""
        if self.finished:
            return
        plan = self._plan
        token = describe(plan.tokenizer, draw)
        [data] = [b""] if silent else self.visible([token.id])
        only_heals = 0 < len(token.bytes) <= self._hidden
        self._hidden = max(self._hidden - len(token.bytes), 0)
        if only_heals:
            return
        self.output.count()
        if token.id in plan.tables.stop_tokens and not self.output.in_reasoning:
            if plan.knobs.include_stop and not plan.constrained:
                self._add([token], [token.bytes])
            self.finish("stop_token", last_token=token)
        elif self.is_end(token.id):
            self.finish("end_token", last_token=token)
        else:
            self._add([token], [data])

    def catch_up(self, tokens: list[int]) -> None:
        """`write` for several plain draws at once, where it `can_lag`. None of them is an end token."""
        self.output.count(len(tokens))
        tokenizer = self._plan.tokenizer
        described = [_plain(tokenizer, token) for token in tokens]
        pieces = [token.bytes for token in described] if tokenizer.special.isdisjoint(tokens) else self.visible(tokens)
        if self._drops_space or not pieces[-1] or pieces[-1][-1] >= 0x80:
            self._add(described, pieces)
        else:  # The text ends with a whole character, so that all of it goes out, whichever token made which part.
            self.output.write(self._decoder.decode(b"".join(pieces)), zip(described, repeat(0)))
            self._collect()

    def finish(self, cause: Cause, last_token: Token | None = None) -> None:
        """End now, unless the text has just ended of itself. What was held back is let out."""
        if self.finished:
            return
        self.output.write(self._decoder.decode(b"", final=True))
        self.output.close(cause)
        self._collect(last_token if self.output.cause == cause else None)

    def _add(self, tokens: list[Token], pieces: list[bytes]) -> None:
        written = ""
        lengths: list[tuple[Token, int]] = []
        for token, piece in zip(tokens, pieces, strict=True):
            text = self._decoder.decode(piece)
            if text and self._drops_space:
                text = text.removeprefix(" ")
                self._drops_space = False
            written += text
            if self.partial_character:  # It claims that character, as only the last token of a write may.
                self.output.write(written, [*lengths, (token, len(text) + 1)])
                written = ""
                lengths = []
            else:
                lengths.append((token, len(text)))
        if lengths:
            self.output.write(written, lengths)
        self._collect()

    def _collect(self, last_token: Token | None = None) -> None:
        if self.output.cause:
            if fault := self.output.fault():
                raise SamplingError(f"the reply cannot be finished: {fault}")
            self.output.finish(last_token)
            self.finished = True
        self.events += self.output.take()
