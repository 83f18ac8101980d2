"""Steps that change particular tokens: masks, bias and penalties."""

from __future__ import annotations

import numpy as np
from numba import carray

from trimtab.sampling.kernels.history import COUNTED, SEEN, TOKEN, match_lengths, tally_of, visible
from trimtab.sampling.kernels.intrinsics import BLOCK, LANES, keep_lanes, lowest_bit, pointer
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import PROTECTED, Array, Row, State, doubles, floats, integers
from trimtab.sampling.kernels.row import MASKED, add, index_of, logits_of, mask, put, saturate, scan, writable

_EVERY_LANE = np.uint64(2**LANES - 1)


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
        logits, ids = writable(row), integers(row.ids, row.count)
        whole = 0 if row.listed else len(logits) // LANES
        for word in range(whole):
            if words[word] != _EVERY_LANE:
                keep_lanes(logits, word * LANES, words[word])
        for index in range(whole * LANES, len(logits)):
            token = ids[index] if row.listed else index
            if not words[token // LANES] >> np.uint64(token % LANES) & np.uint64(1):
                logits[index] = MASKED
    scan(row)


@kernel
def ban(row: Row, tokens: Array) -> None:
    for token in tokens:
        writable(row)
        mask(row, np.int64(token))


@kernel
def no_repeat_ngram(row: Row, state: State) -> None:
    tokens, needed = visible(state, np.int64(0)), state.no_repeat_ngram_size - 1
    if needed == 0:
        ban(row, tokens)
        return
    lengths = match_lengths(state, tokens)
    for shift in range(1, len(tokens)):
        if lengths[shift] >= needed:
            ban(row, tokens[len(tokens) - shift :][:1])


@kernel
def bias(row: Row, state: State) -> None:
    writable(row)
    values, exempt = doubles(state.bias_values, state.bias_count), _exempt(state)
    for index, token in enumerate(integers(state.bias_tokens, state.bias_count)):
        if not exempt[token] & PROTECTED:
            add(row, np.int64(token), values[index])


@kernel
def repetition(row: Row, state: State) -> None:
    logits, exempt, tally, factor = writable(row), _exempt(state), tally_of(state), state.repetition_penalty
    for line in range(len(tally)):
        token = np.int64(tally[line, TOKEN])
        index = index_of(row, token)
        if tally[line, SEEN] and not exempt[token] & PROTECTED and index >= 0:
            logit = logits[index]
            if logit != MASKED:
                put(row, index, saturate(logit / factor if logit > 0 else logit * factor))


@kernel
def frequency(row: Row, state: State) -> None:
    writable(row)
    exempt, tally = _exempt(state), tally_of(state)
    for line in range(len(tally)):
        token, count = np.int64(tally[line, TOKEN]), tally[line, COUNTED]
        if count and not exempt[token] & PROTECTED:
            add(row, token, -(count * state.frequency_penalty + state.presence_penalty))


@kernel
def dry(row: Row, state: State) -> None:
    allowed = state.dry_allowed_length
    if state.since_breaker < allowed:
        return
    tokens, exempt = visible(state, state.dry_penalty_last_n), _exempt(state)
    lengths = match_lengths(state, tokens)
    longest, repeated, count = integers(row.zeros, state.vocab_size), integers(row.spare, state.vocab_size), 0
    for shift in range(1, len(tokens)):
        token = tokens[np.uint64(len(tokens) - shift)]
        if lengths[np.uint64(shift)] >= allowed and not exempt[token]:
            if longest[token] == 0:
                repeated[count] = token
                count += 1
            longest[token] = max(longest[token], min(lengths[shift], state.since_breaker))
    for token in repeated[:count]:
        writable(row)
        add(row, np.int64(token), -state.dry_multiplier * state.dry_base ** float(longest[token] - allowed))
        longest[token] = 0
