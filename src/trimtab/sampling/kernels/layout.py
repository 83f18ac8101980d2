"""The two records that Python and the kernels share. They hold arrays by address, so a call costs a few integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np
from numba import carray

from trimtab.knobs import KNOBS
from trimtab.sampling.kernels.intrinsics import pointer
from trimtab.sampling.kernels.jit import kernel

Row: TypeAlias = Any  # A ROW record.
State: TypeAlias = Any  # A STATE record.
Array: TypeAlias = Any
# Numba compiles a kernel once for each literal that is passed to it. Passing `int64(literal)` prevents that.
int64: Callable[[Any], int] = cast(Any, np.int64)

# What `run` does besides its steps.
LOAD = 1
DRAW = 2
PREFETCH = 4  # With LOAD, for a batch's rows, which are seldom in a cache.

# What it returns in place of a token.
FILTERED = -1
NOT_A_NUMBER = -2
INFINITE = -3
EMPTY = -4
NOT_RUN = -5  # The history has no room for the token.

# The columns of `run_many`'s jobs: two addresses, and what `run` returned.
JOB_STATE = 0
JOB_LOGITS = 1
JOB_RESULT = 2

# Bits of `State.exempt`.
PROTECTED = 1
BREAKER = 2

BINS = 1024  # Of the histogram that finds a cut.

NUMERIC_KNOBS = {name: type(knob.default) for name, knob in KNOBS.items() if type(knob.default) in (bool, int, float)}


def _record(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


_ADDRESS = np.int64

# One request's knobs and memory.
STATE = _record(
    **{name: np.float64 if kind is float else np.int64 for name, kind in NUMERIC_KNOBS.items()},
    vocab_size=np.int64,
    key=np.uint64,
    ops=_ADDRESS,  # int32[op_count]: the steps' opcodes, in order
    op_count=np.int64,
    deferred_op=np.int64,  # The index of a top-p that the draw may apply by rejection, or -1.
    allowed_bits=_ADDRESS,  # uint64, a bit for each token
    grammar_bits=_ADDRESS,
    banned=_ADDRESS,  # int32[banned_count]
    banned_count=np.int64,
    ends=_ADDRESS,  # int32[end_count]: what the minimum length masks
    end_count=np.int64,
    bias_tokens=_ADDRESS,  # int32[bias_count]
    bias_values=_ADDRESS,  # float64[bias_count]
    bias_count=np.int64,
    exempt=_ADDRESS,  # uint8[vocab_size]: PROTECTED and BREAKER bits
    history=_ADDRESS,  # int32[length]: prompt, then output
    length=np.int64,
    capacity=np.int64,  # The most tokens that `history`, and each array as long as it, can take.
    prompt_length=np.int64,
    since_breaker=np.int64,  # How many tokens have come since DRY's last breaker.
    latest=_ADDRESS,  # int32[vocab_size]: 1 + a token's last index in the history, or 0. Null if nothing needs it.
    earlier=_ADDRESS,  # int32[length]: likewise, for the occurrence before each
    matches=_ADDRESS,  # int32[length], scratch
    tally=_ADDRESS,  # int32[tally_count, 3]: a token, and its counts for repetition and for frequency
    tally_count=np.int64,
    tally_place=_ADDRESS,  # int32[vocab_size]: 1 + a token's row in the tally, or 0. Null if no penalty is on.
    feedback=_ADDRESS,  # float64[length + 1, 2]: mirostat's mu and adaptive-p's average, before each token
    feedback_probabilities=_ADDRESS,  # float32[2, vocab_size]: what those two steps saw, and will learn from
)

# One thread's candidates and scratch space. The candidates are `logits[:count]`, in order of token id.
# A token's true logit is its entry times `scale`, so that a temperature touches no memory.
ROW = _record(
    logits=_ADDRESS,  # The caller's until a step writes; then `own`.
    count=np.int64,
    listed=np.bool_,  # Whether `ids` names the candidates. If not, entry i is token i.
    edited=np.bool_,  # Whether some of `maxima` are NaN, which marks a block to scan again.
    prefetches=np.bool_,  # Whether a scan should ask for its logits ahead.
    top=np.float32,  # The largest entry.
    scale=np.float64,
    nucleus=np.float64,  # A top-p left to the draw, or 1,
    nucleus_scale=np.float64,  # and the scale that it saw.
    # Each of the rest has four bytes for each token of the vocabulary.
    own=_ADDRESS,  # The row's own copy of the logits.
    ids=_ADDRESS,
    maxima=_ADDRESS,  # The largest entry of each block.
    weights=_ADDRESS,  # Scratch,
    scores=_ADDRESS,  # scratch,
    spare=_ADDRESS,  # scratch,
    zeros=_ADDRESS,  # and scratch that is all zero between steps.
    bins=_ADDRESS,
)
ROW_ARRAYS = ("own", "ids", "maxima", "weights", "scores", "spare", "zeros", "bins")


@kernel
def floats(address: int, count: int) -> Array:
    return carray(pointer(address), count, np.float32)


@kernel
def doubles(address: int, count: int) -> Array:
    return carray(pointer(address), count, np.float64)


@kernel
def integers(address: int, count: int) -> Array:
    return carray(pointer(address), count, np.int32)
