"""The sampler's mask for a compiled grammar, as one sequence goes through it."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher

from trimtab.constraints.grammar import Grammar, describe
from trimtab.constraints.preflight import LONGEST_FORCED, TOO_LONG
from trimtab.errors import SamplingError
from trimtab.sampling.native import bits_for
from trimtab.sampling.tables import TokenTables


class Constraint:
    """The mask for the next token. End tokens and stop ids are in it only while the grammar accepts."""

    def __init__(self, grammar: Grammar, tables: TokenTables, end_tokens: Sequence[int], *, ignore_eos: bool) -> None:
        size = tables.vocab_size
        if len(grammar.tokenizer) != size:
            raise ValueError(f"the grammar was compiled for {len(grammar.tokenizer)} tokens, not {size}")
        self.bits = bits_for((), size)
        self._grammar = grammar
        self._matcher = grammar.matcher.deep_copy()
        self._matcher_bytes = 4 * math.ceil(size / 32)  # llguidance's mask is in 32-bit words.
        self._end_tokens = frozenset((*end_tokens, *grammar.tokenizer.end_tokens))
        self._stop_tokens = tables.stop_tokens
        self._not_ending = ~(bits_for(self._end_tokens, size) | tables.stop_bits)
        self._ending_early = bits_for(() if ignore_eos else end_tokens, size) | tables.stop_bits
        self._offsets = [0]  # The output's length in bytes, before each token and after the last.
        self._matched = 0  # How many tokens the matcher has been given; it never sees those after an end or a lapse.
        self._fresh = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Constraint:
        twin = copy.copy(self)
        twin.bits = copy.deepcopy(self.bits, memo)
        twin._offsets = list(self._offsets)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def _lapsed(self) -> bool:
        return self._grammar.lapses_after is not None and self._offsets[-1] >= self._grammar.lapses_after

    @property
    def _ended(self) -> bool:
        return self._matched < len(self._offsets) - 1

    @property
    def finished(self) -> bool:
        if self._grammar.lapses_after is not None:
            return False
        self.refresh()  # The matcher may learn only from a mask that nothing can follow.
        return self._ended or self._matcher.is_stopped()

    def refresh(self) -> None:
        if self._fresh:
            return
        self._fresh = True
        if self._lapsed:
            self.bits.fill(0xFF)
            return
        matcher = self._matcher
        if not (self._ended or matcher.is_stopped()):
            matcher.unsafe_compute_mask_ptr(self.bits.ctypes.data, self._matcher_bytes)
        _check(matcher)
        if self._ended or matcher.is_stopped():
            np.invert(self._not_ending, out=self.bits)
            return
        self.bits &= self._not_ending
        if matcher.is_accepting():
            self.bits |= self._ending_early

    def forced(self) -> list[int]:
        if self._grammar.lapses_after is not None or self._ended:
            return []
        tokens = self._matcher.compute_ff_tokens()
        _check(self._matcher)
        if sum(len(self._grammar.tokenizer.pieces[token]) for token in tokens) > LONGEST_FORCED:
            raise SamplingError(f"the constraint failed: {TOO_LONG}")
        return tokens

    def consume(self, token: int) -> None:
        matcher = self._matcher
        is_ending = token in self._end_tokens or token in self._stop_tokens
        if not (self._lapsed or (is_ending and matcher.is_accepting())):
            if self._ended or matcher.try_consume_tokens([token]) != 1:
                _check(matcher)
                raise SamplingError(f"the constraint does not allow token {token} here")
            self._matched += 1
        self._offsets.append(self._offsets[-1] + len(self._grammar.tokenizer.pieces[token]))
        self._fresh = False

    def rewind(self, count: int) -> None:
        del self._offsets[len(self._offsets) - count :]
        if (excess := self._matched - (len(self._offsets) - 1)) > 0:
            self._matcher.rollback(excess)
            self._matched -= excess
            _check(self._matcher)
        self._fresh = False


def _check(matcher: LLMatcher) -> None:
    """llguidance latches its errors and raises none."""
    if matcher.is_error():
        raise SamplingError(f"the constraint failed: {describe(matcher.get_error())}")
