"""Sampling many rows in one call, each with its own knobs."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trimtab.errors import BatchSamplingError, SamplingError
from trimtab.sampling import gpu, native
from trimtab.sampling.kernels import entries
from trimtab.sampling.kernels.layout import JOB_LOGITS, JOB_RESULT, JOB_STATE, NOT_RUN
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Sampler
from trimtab.sampling.threads import ask_for_help

_MOST_THREADS = 32  # Each keeps a workspace of eight rows for good.
_ROWS_FOR_A_THREAD = 4  # Fewer take less time than waking it, or than laying out a batch.
_NAP_SECONDS = 1e-4  # While a helper has a slow row, or no core.
_Outcome = tuple[list[Any], dict[int, SamplingError]]  # Each row's token or None, and the errors by row.


def sample_batch(samplers: Sequence[Sampler], rows: Any, *, threads: int = 1) -> list[int]:
    """Draw one token for each sampler from its row: the same tokens that `sample` gives one at a time.

    `rows` is a 2-D array or tensor, or a sequence of rows. A tensor on a GPU is sampled there, but for rows with
    steps that only the host has. If some rows fail, the others are still drawn, and `BatchSamplingError` holds both.
    """
    if len(rows) != len(samplers):
        raise ValueError(f"{len(samplers)} samplers need as many rows, not {len(rows)}")
    if len(set(samplers)) != len(samplers):
        raise ValueError("a sampler appears twice in the batch")
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    if not samplers:
        return []
    sizes = {sampler.vocab_size for sampler in samplers}
    on_gpu = getattr(rows, "is_cuda", False) and _is_matrix(rows, sizes) and gpu.works_on(rows.device)
    tokens, errors = _sample_on_gpu(samplers, rows, threads) if on_gpu else _sample_on_host(samplers, rows, threads)
    if errors:
        raise BatchSamplingError(tokens, dict(sorted(errors.items())))
    return tokens


def sample_plain(
    samplers: Sequence[Sampler], rows: Sequence[Logits], threads: int
) -> tuple[list[int], dict[int, Exception]]:
    """The tokens, and any errors by row. It is for plain samplers and an engine's rows, which need no conversion."""
    tokens = [NOT_RUN] * len(samplers)
    if len(samplers) >= _ROWS_FOR_A_THREAD:
        with suppress(TypeError, ValueError):  # A row is not as the engine promised, and `sample` will say how.
            vocab_size = samplers[0].vocab_size
            states = [sampler._state.address for sampler in samplers]
            threads = min(threads, len(samplers) // _ROWS_FOR_A_THREAD)
            tokens = _run(states, _addresses_of(rows, vocab_size), vocab_size, threads, memory=(samplers, rows))
    errors: dict[int, Exception] = {}
    for index, token in enumerate(tokens):
        if token < 0:
            try:
                tokens[index] = samplers[index].sample(rows[index])
            except Exception as error:
                errors[index] = error
    return tokens, errors


def _addresses_of(rows: Sequence[Logits], vocab_size: int) -> Sequence[int]:
    """`from_buffer` checks the size, and is quicker than NumPy."""
    if isinstance(rows, np.ndarray):
        first = ctypes.addressof((ctypes.c_float * (len(rows) * vocab_size)).from_buffer(rows))
        return range(first, first + rows.nbytes, rows.strides[0])
    view_of: Any = (ctypes.c_float * vocab_size).from_buffer
    return list(map(ctypes.addressof, map(view_of, rows)))


def _is_matrix(rows: Any, sizes: set[int]) -> bool:
    return getattr(rows, "ndim", None) == 2 and sizes == {rows.shape[1]}


def _sample_on_gpu(samplers: Sequence[Sampler], rows: Any, threads: int) -> _Outcome:
    from trimtab.sampling.gpu.batch import draw

    drawn = draw(samplers, rows)
    tokens: list[Any] = drawn.tolist()
    errors: dict[int, SamplingError] = {}
    for index, (sampler, token) in enumerate(zip(samplers, tokens, strict=True)):
        if token >= 0:
            sampler._state.extend(drawn[index : index + 1])
            try:
                sampler._record(token)
            except SamplingError as error:
                tokens[index] = None
                errors[index] = error
    if left := np.flatnonzero(drawn < 0).tolist():
        host_tokens, host_errors = _sample_on_host([samplers[index] for index in left], rows[left], threads)
        for index, token in zip(left, host_tokens, strict=True):
            tokens[index] = token
        errors |= {left[place]: error for place, error in host_errors.items()}
    return tokens, errors


def _sample_on_host(samplers: Sequence[Sampler], rows: Any, threads: int) -> _Outcome:
    sizes = {sampler.vocab_size for sampler in samplers}
    rows, addresses = _addressed(samplers, rows, sizes)
    errors: dict[int, SamplingError] = {}
    states = [sampler._state.address if sampler.is_plain else 0 for sampler in samplers]
    tended = [index for index, state in enumerate(states) if not state]  # The rows that Python has a part in.
    for index in tended:
        try:
            states[index] = 0 if samplers[index]._program.in_python else samplers[index]._prepare()
        except SamplingError as error:
            errors[index] = error

    tokens: list[Any] = _run(states, addresses, max(sizes), threads, memory=(samplers, rows))
    for index in sorted({*tended, *(index for index, token in enumerate(tokens) if token < 0)}):
        sampler = samplers[index]
        result = tokens[index]
        tokens[index] = None
        try:
            if index not in errors:
                tokens[index] = sampler.sample(rows[index]) if result == NOT_RUN else sampler._record(result)
        except SamplingError as error:
            errors[index] = error
    return tokens, errors


def _addressed(samplers: Sequence[Sampler], rows: Any, sizes: set[int]) -> tuple[Any, NDArray[np.int64]]:
    """The rows as float32, which the caller must keep alive, and the address of each."""
    if _is_matrix(rows, sizes):
        matrix = native.as_float32(rows)
        first = matrix.ctypes.data
        return matrix, np.arange(first, first + matrix.nbytes, matrix.shape[1] * matrix.itemsize)
    listed = [native.as_row(row, sampler.vocab_size) for row, sampler in zip(rows, samplers, strict=True)]
    return listed, np.array([row.ctypes.data for row in listed], np.int64)


def _run(states: list[int], rows: ArrayLike, vocab_size: int, threads: int, memory: object) -> list[int]:
    """Each row's result. The addresses point into `memory`, which a helper keeps alive if its caller is interrupted."""
    jobs = np.empty((len(states), 3), np.int64)
    jobs[:, JOB_STATE] = states
    jobs[:, JOB_LOGITS] = rows
    taken, done = ctypes.c_int64(), ctypes.c_int64()

    def work(_: object = memory) -> None:
        entries.run_many(jobs, ctypes.addressof(taken), ctypes.addressof(done), native.workspace(vocab_size).address)

    ask_for_help(work, min(threads, len(jobs), _MOST_THREADS) - 1)
    work()
    while not entries.soon_reaches(ctypes.addressof(done), len(jobs)):
        time.sleep(_NAP_SECONDS)
    results: list[int] = jobs[:, JOB_RESULT].tolist()
    return results
