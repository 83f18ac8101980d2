"""The kernels that Python calls. They trust their addresses and ids, which `sampling.native` vouches for."""

from __future__ import annotations

import math

import numpy as np
from numba import carray, types

from trimtab.sampling.kernels import edits, history, shaping, truncations
from trimtab.sampling.kernels.draw import draw
from trimtab.sampling.kernels.intrinsics import claim, pointer
from trimtab.sampling.kernels.jit import entry, inlined, kernel
from trimtab.sampling.kernels.layout import (
    DRAW,
    EMPTY,
    FILTERED,
    INFINITE,
    LOAD,
    NOT_A_NUMBER,
    NOT_RUN,
    ROW,
    STATE,
    Array,
    Op,
    Row,
    State,
    floats,
    int64,
    integers,
)
from trimtab.sampling.kernels.ranking import best, keep, keep_best, keep_weights_from
from trimtab.sampling.kernels.row import MASKED, index_of, load, logits_of, settle
from trimtab.sampling.kernels.weights import mass

_INT = types.int64
_LOGITS = types.Array(types.float32, 1, "C", readonly=True)


@inlined
def _step(op: int, row: Row, state: State) -> None:
    if op == Op.allowed_tokens:
        edits.allow(row, state, state.allowed_bits)
    elif op == Op.grammar:
        edits.allow(row, state, state.grammar_bits)
    elif op == Op.banned_tokens:
        edits.ban(row, integers(state.banned, state.banned_count))
    elif op == Op.min_output_tokens and state.length - state.prompt_length < state.min_output_tokens:
        edits.ban(row, integers(state.ends, state.end_count))
    elif op == Op.no_repeat_ngram:
        edits.no_repeat_ngram(row, state)
    elif op == Op.bias:
        edits.bias(row, state)
    elif op == Op.repetition or op == Op.frequency:
        edits.penalise(row, state, history.SEEN if op == Op.repetition else history.COUNTED)
    elif op == Op.dry:
        edits.dry(row, state)
    elif op == Op.temperature:
        shaping.temperature(row, state)
    elif op == Op.smoothing:
        shaping.smoothing(row, state)
    elif op == Op.top_n_sigma:
        truncations.top_n_sigma(row, state)
    elif op == Op.top_k or op == Op.greedy:
        keep_best(row, state.top_k if op == Op.top_k else 1)
    elif op == Op.tail_free:
        truncations.tail_free(row, state)
    elif op == Op.top_p:
        truncations.top_p(row, state)
    elif op == Op.min_p:
        keep_weights_from(row, state.min_p, state.min_keep)
    elif op == Op.typical:
        truncations.typical(row, state)
    elif op == Op.top_a:
        truncations.top_a(row, state)
    elif op == Op.epsilon:
        truncations.epsilon(row, state)
    elif op == Op.eta:
        truncations.eta(row, state)
    elif op == Op.xtc:
        truncations.xtc(row, state)
    elif op == Op.mirostat:
        shaping.mirostat(row, state)
    elif op == Op.adaptive_p:
        shaping.adaptive_p(row, state)


@kernel
def _state_at(address: int) -> State:
    return carray(pointer(address), 1, STATE)[0]


@kernel
def _row_at(address: int) -> Row:
    return carray(pointer(address), 1, ROW)[0]


@kernel
def _health(row: Row) -> int:
    return NOT_A_NUMBER if math.isnan(row.top) else INFINITE if row.top == np.inf else EMPTY if row.top == MASKED else 0


@entry(_INT(_INT, _INT, _LOGITS, _INT, _INT, _INT))
def run(state_address: int, row_address: int, logits: Array, first: int, last: int, actions: int) -> int:
    """Run steps `first` to `last`, after a LOAD and before a DRAW if asked. Returns the token or a negative code."""
    state, row = _state_at(state_address), _row_at(row_address)
    if actions & DRAW and state.length >= state.capacity:
        return NOT_RUN
    if actions & LOAD:
        load(row, int64(logits.ctypes.data), state.vocab_size)
    ops = integers(state.ops, state.op_count)
    for index in range(first, last):
        if _health(row):
            break
        if index == state.deferred_op and actions & DRAW and not row.listed:
            row.nucleus, row.nucleus_scale = state.top_p, row.scale
        else:
            _step(ops[index], row, state)
            settle(row)
    if _health(row) or not actions & DRAW:
        return _health(row) or FILTERED
    token = draw(row, state)
    history.push(state, token)
    shaping.learn(state, token)
    return token


@entry(types.void(_INT[:, ::1], _INT, _INT))
def run_many(jobs: Array, next_job: int, row: int) -> None:
    """Sample each job (state or 0, logits, result). Threads share the work through the counter at `next_job`."""
    index = claim(next_job)
    while index < len(jobs):
        jobs[index, 2] = NOT_RUN
        if jobs[index, 0]:
            state = _state_at(jobs[index, 0])
            logits = floats(jobs[index, 1], state.vocab_size)
            jobs[index, 2] = run(jobs[index, 0], row, logits, 0, state.op_count, LOAD | DRAW)
        index = claim(next_job)


@entry(_INT(_INT, _LOGITS))
def load_row(row: int, logits: Array) -> int:
    load(_row_at(row), int64(logits.ctypes.data), len(logits))
    return _health(_row_at(row))


@entry(types.UniTuple(types.float64, 2)(_INT, _INT, _INT))
def summarise(address: int, token: int, count: int) -> tuple[float, float]:
    """A token's log probability, and ln Z. Leaves the row listing its `count` best, or one."""
    row = _row_at(address)
    log_mass, index = math.log(mass(row)), index_of(row, token)
    gap = np.float64(row.top) - logits_of(row)[index] if index >= 0 else np.inf
    floor, ties = best(row, max(count, 1))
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
