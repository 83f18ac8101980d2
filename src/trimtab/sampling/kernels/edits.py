"""Steps that change particular tokens: masks, bias and penalties."""

from __future__ import annotations

import numpy as np
from numba import carray

from trimtab.sampling.kernels.dispatch import step
from trimtab.sampling.kernels.history import COUNTED, SEEN, TOKEN, continuations, tally_of, visible
from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, copy_lanes, lowest_bit, pointer
from trimtab.sampling.kernels.jit import inlined, kernel
from trimtab.sampling.kernels.layout import PROTECTED, Array, Row, State, doubles, floats, int64, integers
from trimtab.sampling.kernels.row import MASKED, add, logits_of, mask, put, saturate, scan, token_at, writable


@kernel
def _exempt(state: State) -> Array:
    return carray(pointer(state.exempt), state.vocab_size, np.uint8)


@kernel
def _list_allowed(row: Row, words: Array) -> None:
    logits = logits_of(row)
    own = floats(row.own, row.count)
    ids = integers(row.ids, row.count)
    count = 0
    for word in range(len(words)):
        bits = words[word]
        while bits:
            token = word * LANES + lowest_bit(bits)
            bits &= bits - np.uint64(1)
            if token < len(logits):
                own[count] = logits[token]
                ids[count] = token
                count += 1
    row.logits = row.own
    row.count = count
    row.listed = True


@kernel
def _allow(row: Row, state: State, address: int) -> None:
    """Mask every token whose bit is clear."""
    words = carray(pointer(address), (state.vocab_size + LANES - 1) // LANES, np.uint64)
    occupied = 0
    for bits in words:
        if bits:
            occupied += 1
    if not row.listed and occupied * 8 < len(words) + BLOCK // LANES:  # Few are left, so skip the copy.
        _list_allowed(row, words)
    else:
        logits = logits_of(row)
        own = floats(row.own, row.count)
        ids = integers(row.ids, row.count)
        whole = 0 if row.listed else len(logits) // LANES
        for word in range(whole):
            copy_lanes(logits, own, word * LANES, words[word])
        for index in range(whole * LANES, len(logits)):
            token = ids[index] if row.listed else index
            allowed = words[token // LANES] >> np.uint64(token % LANES) & np.uint64(1)
            own[index] = logits[index] if allowed else MASKED
        row.logits = row.own
    scan(row)


@kernel
def _ban(row: Row, tokens: Array) -> None:
    for token in tokens:
        writable(row)
        mask(row, int64(token))


@step
@inlined
def allowed_tokens(row: Row, state: State) -> None:
    _allow(row, state, state.allowed_bits)


@step
@inlined
def grammar(row: Row, state: State) -> None:
    _allow(row, state, state.grammar_bits)


@step
@inlined
def banned_tokens(row: Row, state: State) -> None:
    _ban(row, integers(state.banned, state.banned_count))


@step
@inlined
def min_output_tokens(row: Row, state: State) -> None:
    if state.length - state.prompt_length < state.min_output_tokens:
        _ban(row, integers(state.ends, state.end_count))


@step
@kernel
def no_repeat_ngram(row: Row, state: State) -> None:
    tokens = visible(state, int64(0))
    needed = state.no_repeat_ngram_size - 1
    if needed:
        tokens = continuations(row, state, tokens, needed)
        for token in tokens:
            integers(row.zeros, state.vocab_size)[token] = 0
    _ban(row, tokens)


@step
@kernel
def bias(row: Row, state: State) -> None:
    writable(row)
    values = doubles(state.bias_values, state.bias_count)
    exempt = _exempt(state)
    for index, token in enumerate(integers(state.bias_tokens, state.bias_count)):
        if not exempt[token] & PROTECTED:
            add(row, int64(token), values[index])


@kernel
def _penalise(row: Row, state: State, column: int) -> None:
    """The repetition penalty for the tally's SEEN column, or frequency and presence for its COUNTED."""
    logits = writable(row)
    exempt = _exempt(state)
    tally = tally_of(state)
    places = integers(state.tally_place, state.vocab_size)
    factor = state.repetition_penalty
    # A short list of candidates is looked up in the tally. Otherwise the tally is looked up in the row.
    for turn in range(len(logits) if row.listed else len(tally)):
        if row.listed:
            token = token_at(row, turn)
            index = turn
            line = places[token] - 1
        else:
            token = int64(tally[turn, TOKEN])
            index = token
            line = turn
        count = tally[line, column] if line >= 0 else 0
        logit = logits[index]
        if count and logit != MASKED and not exempt[token] & PROTECTED:
            if column == SEEN:
                changed = logit / factor if logit > 0 else logit * factor
            else:
                changed = logit - (count * state.frequency_penalty + state.presence_penalty) / row.scale
            put(row, index, saturate(changed))


@step
@inlined
def repetition(row: Row, state: State) -> None:
    _penalise(row, state, int64(SEEN))


@step
@inlined
def frequency(row: Row, state: State) -> None:
    _penalise(row, state, int64(COUNTED))


@step
@kernel
def dry(row: Row, state: State) -> None:
    allowed = state.dry_allowed_length
    if state.since_breaker < allowed:
        return
    longest = integers(row.zeros, state.vocab_size)
    exempt = _exempt(state)
    for token in continuations(row, state, visible(state, state.dry_penalty_last_n), allowed):
        excess = min(longest[token], state.since_breaker) - allowed
        longest[token] = 0
        if not exempt[token]:
            writable(row)
            add(row, int64(token), -state.dry_multiplier * state.dry_base ** float(excess))
