"""Steps that change particular tokens: masks, bias and penalties."""

from __future__ import annotations

import numpy as np
from numba import carray

from trimtab.sampling.kernels.history import SEEN, TOKEN, continuations, tally_of, visible
from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, copy_lanes, lowest_bit, pointer
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import PROTECTED, Array, Row, State, doubles, floats, int64, integers
from trimtab.sampling.kernels.row import MASKED, add, logits_of, mask, put, saturate, scan, token_at, writable


@kernel
def _exempt(state: State) -> Array:
    return carray(pointer(state.exempt), state.vocab_size, np.uint8)


@kernel
def _list_allowed(row: Row, words: Array) -> None:
    logits, own, ids, count = logits_of(row), floats(row.own, row.count), integers(row.ids, row.count), 0
    for word in range(len(words)):
        bits = words[word]
        while bits:
            token = word * LANES + lowest_bit(bits)
            bits &= bits - np.uint64(1)
            if token < len(logits):
                own[count], ids[count] = logits[token], token
                count += 1
    row.logits, row.count, row.listed = row.own, count, True


@kernel
def allow(row: Row, state: State, address: int) -> None:
    """Mask every token whose bit is clear."""
    words = carray(pointer(address), (state.vocab_size + LANES - 1) // LANES, np.uint64)
    occupied = 0
    for bits in words:
        occupied += bits != 0
    if not row.listed and occupied * 8 < len(words) + BLOCK // LANES:  # Few are left, so skip the copy.
        _list_allowed(row, words)
    else:
        logits, own, ids = logits_of(row), floats(row.own, row.count), integers(row.ids, row.count)
        whole = 0 if row.listed else len(logits) // LANES
        for word in range(whole):
            copy_lanes(logits, own, word * LANES, words[word])
        for index in range(whole * LANES, len(logits)):
            token = ids[index] if row.listed else index
            own[index] = logits[index] if words[token // LANES] >> np.uint64(token % LANES) & np.uint64(1) else MASKED
        row.logits = row.own
    scan(row)


@kernel
def ban(row: Row, tokens: Array) -> None:
    for token in tokens:
        writable(row)
        mask(row, int64(token))


@kernel
def no_repeat_ngram(row: Row, state: State) -> None:
    tokens, needed = visible(state, int64(0)), state.no_repeat_ngram_size - 1
    if needed:
        tokens = continuations(row, state, tokens, needed)
        for token in tokens:
            integers(row.zeros, state.vocab_size)[token] = 0
    ban(row, tokens)


@kernel
def bias(row: Row, state: State) -> None:
    writable(row)
    values, exempt = doubles(state.bias_values, state.bias_count), _exempt(state)
    for index, token in enumerate(integers(state.bias_tokens, state.bias_count)):
        if not exempt[token] & PROTECTED:
            add(row, int64(token), values[index])


@kernel
def penalise(row: Row, state: State, column: int) -> None:
    """The repetition penalty for the tally's SEEN column, or frequency and presence for its COUNTED."""
    logits, exempt, tally = writable(row), _exempt(state), tally_of(state)
    places, factor = integers(state.tally_place, state.vocab_size), state.repetition_penalty
    for turn in range(len(logits) if row.listed else len(tally)):
        token = token_at(row, turn) if row.listed else int64(tally[turn, TOKEN])
        index, line = (turn, places[token] - 1) if row.listed else (token, turn)
        count, logit = tally[line, column] if line >= 0 else 0, logits[index]
        if count and logit != MASKED and not exempt[token] & PROTECTED:
            if column == SEEN:
                changed = logit / factor if logit > 0 else logit * factor
            else:
                changed = logit - (count * state.frequency_penalty + state.presence_penalty) / row.scale
            put(row, index, saturate(changed))


@kernel
def dry(row: Row, state: State) -> None:
    allowed = state.dry_allowed_length
    if state.since_breaker < allowed:
        return
    longest, exempt = integers(row.zeros, state.vocab_size), _exempt(state)
    for token in continuations(row, state, visible(state, state.dry_penalty_last_n), allowed):
        excess, longest[token] = min(longest[token], state.since_breaker) - allowed, 0
        if not exempt[token]:
            writable(row)
            add(row, int64(token), -state.dry_multiplier * state.dry_base ** float(excess))
