"""The tokens so far, and what the penalties need to know of them. Adding or removing a token is O(1)."""

from __future__ import annotations

import numpy as np
from numba import carray

from trimtab.sampling.kernels.intrinsics import pointer
from trimtab.sampling.kernels.jit import kernel
from trimtab.sampling.kernels.layout import Array, Row, State, int64, integers

# The tally's columns.
TOKEN = 0
SEEN = 1  # The count that the repetition penalty reads.
COUNTED = 2  # The count that the frequency and presence penalties read.

# The columns of `feedback`, and the rows of `feedback_probabilities`.
MU = 0
AVERAGE = 1


@kernel
def tally_of(state: State) -> Array:
    return carray(pointer(state.tally), (state.tally_count, 3), np.int32)


@kernel
def feedback_of(state: State) -> Array:
    """What the feedback steps remember now."""
    return carray(pointer(state.feedback), (state.length + 1, 2), np.float64)[state.length]


@kernel
def feedback_probabilities_of(state: State) -> Array:
    return carray(pointer(state.feedback_probabilities), (2, state.vocab_size), np.float32)


@kernel
def _count(state: State, index: int, change: int) -> None:
    """Add the token at `index` of the history to the tally, or take it out."""
    generated = index >= state.prompt_length
    seen = generated or state.penalize_prompt != 0
    counted = generated or state.count_prompt != 0
    if index < 0 or state.tally_place == 0 or not (seen or counted):
        return
    token = integers(state.history, index + 1)[index]
    places = integers(state.tally_place, state.vocab_size)
    if places[token] == 0:
        state.tally_count += 1
        places[token] = state.tally_count
        fresh = tally_of(state)[-1]
        fresh[TOKEN] = token
        fresh[SEEN] = 0
        fresh[COUNTED] = 0
    line = tally_of(state)[places[token] - 1]
    last = tally_of(state)[-1]
    if seen:
        line[SEEN] += change
    if counted:
        line[COUNTED] += change
    if line[SEEN] == 0 and line[COUNTED] == 0:  # The last line takes its place.
        places[last[TOKEN]] = places[token]
        places[token] = 0
        line[TOKEN] = last[TOKEN]
        line[SEEN] = last[SEEN]
        line[COUNTED] = last[COUNTED]
        state.tally_count -= 1


@kernel
def _slide(state: State, index: int, change: int) -> None:
    """Move the penalties' window over the token at `index`: forwards if `change` is 1, and back if it is -1."""
    _count(state, index, change)
    if state.penalty_window > 0:
        _count(state, index - state.penalty_window, -change)


@kernel
def push(state: State, token: int) -> None:
    before = feedback_of(state)
    state.length += 1
    integers(state.history, state.length)[-1] = token
    now = feedback_of(state)
    now[MU] = before[MU]
    now[AVERAGE] = before[AVERAGE]
    _slide(state, state.length - 1, int64(1))
    if state.latest:
        latest = integers(state.latest, state.vocab_size)
        integers(state.earlier, state.length)[-1] = latest[token]
        latest[token] = state.length


@kernel
def pop(state: State) -> None:
    _slide(state, state.length - 1, int64(-1))
    if state.latest:
        token = integers(state.history, state.length)[-1]
        integers(state.latest, state.vocab_size)[token] = integers(state.earlier, state.length)[-1]
    state.length -= 1


@kernel
def visible(state: State, window: int) -> Array:
    """The part of the history in which repeats count."""
    start = 0 if state.penalize_prompt else state.prompt_length
    if window:
        start = max(start, state.length - window)
    return integers(state.history, state.length)[start:]


@kernel
def continuations(row: Row, state: State, tokens: Array, least: int) -> Array:
    """The tokens that have followed the last `least` or more of `tokens`, which is the end of the history.

    Each one's longest such run is put in `row.zeros`, for the caller to clear. This is the Z-algorithm, run
    backwards and only at the earlier occurrences of the last token: the last `lengths[shift]` tokens also ended
    `shift` tokens ago. Indices are cast to unsigned, which spares Numba its test for negative ones.
    """
    longest = integers(row.zeros, state.vocab_size)
    found = integers(row.spare, state.vocab_size)
    count = 0
    lengths = integers(state.matches, len(tokens))
    earlier = integers(state.earlier, state.length)
    last = len(tokens) - 1
    left = 0  # The match that reaches furthest back covers the shifts from `left` to `right`.
    right = 0
    shift = state.length - earlier[-1] if last > 0 else len(tokens)
    while shift <= last:
        length = min(right - shift, lengths[np.uint64(shift - left)]) if shift < right else 1
        while shift + length <= last and tokens[np.uint64(last - length)] == tokens[np.uint64(last - shift - length)]:
            length += 1
        lengths[np.uint64(shift)] = length
        if shift + length > right:
            left = shift
            right = shift + length
        if length >= least:
            token = np.uint32(tokens[np.uint64(last - shift + 1)])
            if longest[token] == 0:
                found[count] = token
                count += 1
            if length > longest[token]:
                longest[token] = length
        if right > last:  # This match reaches the start, so the rest only repeat what is known.
            break
        shift = state.length - earlier[np.uint64(state.length - 1 - shift)]
    return found[:count]
