"""The two records that Python and the kernels share. They hold arrays by address, so a call costs a few integers."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, TypeAlias, cast

import numpy as np
from numba import carray

from trimtab.knobs import KNOBS
from trimtab.knobs.steps import DEFAULT_ORDER
from trimtab.sampling.kernels.intrinsics import pointer
from trimtab.sampling.kernels.jit import kernel

Row: TypeAlias = Any  # A ROW record.
State: TypeAlias = Any  # A STATE record.
Array: TypeAlias = Any
# Numba compiles a kernel again for each type of argument, and takes each literal for a type. This cast prevents it.
int64: Callable[[Any], int] = cast(Any, np.int64)

MASKS = ("allowed_tokens", "grammar", "banned_tokens", "min_output_tokens", "no_repeat_ngram")
Op = cast(Any, IntEnum)("Op", [*MASKS, *DEFAULT_ORDER, "greedy"], module=__name__)

# What `run` does besides its steps.
LOAD, DRAW = 1, 2
# What it returns in place of a token. A draw is not run while the history has no room.
FILTERED, NOT_A_NUMBER, INFINITE, EMPTY, NOT_RUN = -1, -2, -3, -4, -5
# Bits of `State.exempt`.
PROTECTED, BREAKER = 1, 2
BINS = 1024

NUMERIC_KNOBS = {name: type(knob.default) for name, knob in KNOBS.items() if type(knob.default) in (bool, int, float)}


def _record(**fields: Any) -> np.dtype[Any]:
    return np.dtype(list(fields.items()), align=True)


_ADDRESS = np.int64

# One request's knobs and memory.
STATE = _record(
    **{name: np.float64 if kind is float else np.int64 for name, kind in NUMERIC_KNOBS.items()},
    vocab_size=np.int64,
    key=np.uint64,
    ops=_ADDRESS,  # int32[op_count]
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
    exempt=_ADDRESS,  # uint8[vocab_size]
    history=_ADDRESS,  # int32[length]: prompt, then output
    length=np.int64,
    capacity=np.int64,  # The most tokens that `history`, and each array as long as it, can take.
    prompt_length=np.int64,
    since_breaker=np.int64,
    latest=_ADDRESS,  # int32[vocab_size]: 1 + a token's last index in the history, or 0. Null if nothing needs it.
    earlier=_ADDRESS,  # int32[length]: likewise, for the occurrence before each
    matches=_ADDRESS,  # int32[length], scratch
    tally=_ADDRESS,  # int32[tally_count, 3]: a token, and its counts for repetition and for frequency
    tally_count=np.int64,
    tally_place=_ADDRESS,  # int32[vocab_size]: 1 + a token's row in the tally, or 0. Null if no penalty is on.
    memory=_ADDRESS,  # float64[length + 1, 2]: mirostat's mu and adaptive-p's average, before each token
    noted=_ADDRESS,  # float32[2, vocab_size]: the probabilities that those two learn from
)

# One thread's candidates and scratch space. The candidates are `logits[:count]`, in order of token id.
# A token's true logit is its entry times `scale`, so that a temperature touches no memory.
ROW = _record(
    logits=_ADDRESS,  # The caller's until a step writes; then `own`.
    count=np.int64,
    listed=np.bool_,  # Whether `ids` names the candidates. If not, entry i is token i.
    edited=np.bool_,  # Whether some of `maxima` are NaN, which marks a block to scan again.
    top=np.float32,
    scale=np.float64,
    nucleus=np.float64,  # A top-p left to the draw, or 1,
    nucleus_scale=np.float64,  # and the scale that it saw.
    own=_ADDRESS,  # From here on: four bytes for each token of the vocabulary.
    ids=_ADDRESS,
    maxima=_ADDRESS,
    weights=_ADDRESS,
    scores=_ADDRESS,
    spare=_ADDRESS,
    zeros=_ADDRESS,  # Zero between steps.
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
