"""The kernels that Python calls. They trust their addresses and ids, which `sampling.native` vouches for."""

from __future__ import annotations

import math

import numpy as np
from numba import carray, types

from trimtab.sampling.kernels import edits, history, shaping, truncations  # noqa: F401 - they define the steps.
from trimtab.sampling.kernels.dispatch import OPS, dispatcher
from trimtab.sampling.kernels.draw import draw
from trimtab.sampling.kernels.intrinsics import counter_at, fetch_and_increment, pointer
from trimtab.sampling.kernels.jit import entry, kernel
from trimtab.sampling.kernels.layout import (
    DRAW,
    EMPTY,
    FILTERED,
    INFINITE,
    JOB_LOGITS,
    JOB_RESULT,
    JOB_STATE,
    LOAD,
    NOT_A_NUMBER,
    NOT_RUN,
    PREFETCH,
    ROW,
    STATE,
    Array,
    Row,
    State,
    floats,
    int64,
    integers,
)
from trimtab.sampling.kernels.ranking import cut_keeping, keep
from trimtab.sampling.kernels.row import MASKED, index_of, load, logits_of, refresh_maxima
from trimtab.sampling.kernels.weights import mass

_INT = types.int64
_LOGITS = types.Array(types.float32, 1, "C", readonly=True)
_MOST_SPINS = 2**18
_run_step = dispatcher(OPS)


@kernel
def _state_at(address: int) -> State:
    return carray(pointer(address), 1, STATE)[0]


@kernel
def _row_at(address: int) -> Row:
    return carray(pointer(address), 1, ROW)[0]


@kernel
def _fault(row: Row) -> int:
    """The code for why nothing can be drawn from the row, or 0."""
    if math.isnan(row.top):
        return NOT_A_NUMBER
    if row.top == np.inf:
        return INFINITE
    return EMPTY if row.top == MASKED else 0


@entry(_INT(_INT, _INT, _LOGITS, _INT, _INT, _INT))
def run(state_address: int, row_address: int, logits: Array, first: int, last: int, actions: int) -> int:
    """Run steps `first` to `last`, after a LOAD and before a DRAW if asked. Returns the token or a negative code."""
    state = _state_at(state_address)
    row = _row_at(row_address)
    if actions & DRAW and state.length >= state.capacity:
        return NOT_RUN
    if actions & LOAD:
        load(row, int64(logits.ctypes.data), state.vocab_size, actions & PREFETCH != 0)
    ops = integers(state.ops, state.op_count)
    for index in range(first, last):
        if _fault(row):
            break
        if index == state.deferred_op and actions & DRAW and not row.listed:
            row.nucleus = state.top_p
            row.nucleus_scale = row.scale
        else:
            _run_step(ops[index], row, state)
            refresh_maxima(row)
    if _fault(row):
        return _fault(row)
    if not actions & DRAW:
        return FILTERED
    token = draw(row, state)
    history.push(state, token)
    shaping.learn(state, token)
    return token


@entry(types.void(_INT[:, ::1], _INT, _INT, _INT))
def run_many(jobs: Array, taken: int, done: int, row: int) -> None:
    """Sample each job that has a state. Threads share the work through the counters at `taken` and `done`."""
    index = fetch_and_increment(taken)
    while index < len(jobs):
        state_address = jobs[index, JOB_STATE]
        if state_address:
            state = _state_at(state_address)
            logits = floats(jobs[index, JOB_LOGITS], state.vocab_size)
            jobs[index, JOB_RESULT] = run(state_address, row, logits, 0, state.op_count, LOAD | PREFETCH | DRAW)
        else:
            jobs[index, JOB_RESULT] = NOT_RUN
        fetch_and_increment(done)
        index = fetch_and_increment(taken)


@entry(types.boolean(_INT, _INT))
def soon_reaches(counter: int, count: int) -> bool:
    """It spins for about as long as a row takes, since a thread that sleeps takes longer to wake."""
    spins = 0
    while counter_at(counter) < count and spins < _MOST_SPINS:
        spins += 1
    return bool(counter_at(counter) >= count)


@entry(_INT(_INT, _LOGITS))
def load_row(row: int, logits: Array) -> int:
    load(_row_at(row), int64(logits.ctypes.data), len(logits), False)
    return _fault(_row_at(row))


@entry(types.UniTuple(types.float64, 2)(_INT, _INT, _INT))
def summarise(address: int, token: int, count: int) -> tuple[float, float]:
    """A token's log probability, and ln Z. Leaves the row listing its `count` best, or one."""
    row = _row_at(address)
    log_mass = math.log(mass(row))
    index = index_of(row, token)
    gap = np.float64(row.top) - logits_of(row)[index] if index >= 0 else np.inf
    floor, ties = cut_keeping(row, max(count, 1))
    keep(row, floor, ties)
    return -gap * row.scale - log_mass, log_mass


@entry(types.void(_INT, types.int32[::1]))
def extend(state: int, tokens: Array) -> None:
    for token in tokens:
        history.push(_state_at(state), int64(token))


@entry(types.void(_INT, _INT))
def retract(state: int, count: int) -> None:
    for _ in range(count):
        history.pop(_state_at(state))
