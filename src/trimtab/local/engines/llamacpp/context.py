"""A llama.cpp context: a KV cache for each of some sequences. Its caller has checked every id and position."""

from __future__ import annotations

import ctypes
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from trimtab.core.adapters import Adapter
from trimtab.errors import GenerationError, ModelError
from trimtab.local.engines.cache_checkpoints import Checkpoint
from trimtab.local.engines.cores import FreeCores
from trimtab.local.engines.llamacpp.cards import Card
from trimtab.local.engines.llamacpp.library import check_memory, forget_errors, last_error, llama, native
from trimtab.local.engines.llamacpp.portability import OperationWatch
from trimtab.local.engines.llamacpp.sizing import CELL_PADDING, CacheCosts, padded
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import Run

_NO_ROOM = 1
_PARTIAL = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class BaseContext:
    """What generating and embedding share. `size` and `advice` are for the error if there is no room for `params`.

    Without `threads`, their number follows the cores that are free, which changes no bit.
    """

    def __init__(self, weights: Weights, params: Any, threads: int | None, size: str, advice: str) -> None:
        params.n_ubatch = params.n_batch  # One micro-batch for each call: it never splits off a lone token.
        self._free_cores = None if threads else FreeCores()
        params.n_threads = params.n_threads_batch = self._threads = threads or 1
        params.kv_unified = True
        params.offload_kqv = params.op_offload = weights.on_gpu
        forget_errors()
        self.handle = llama.llama_init_from_model(weights.handle, params)
        if not self.handle:
            check_memory(size, advice)
            raise ModelError(f"llama.cpp cannot hold {size}: {last_error()}. {advice}")
        self._batch = llama.llama_batch_ext_init(self.handle)
        self._free = weakref.finalize(self, _free, self.handle, self._batch, weights)  # Closed, or merely dropped.
        self._free.atexit = False  # It may still be running on another thread.
        self._weights = weights

    def decode(self, runs: Sequence[Run]) -> None:
        """One batch, in which a run's slot is its sequence."""
        numbers: list[int] = []
        for sequence, start, tokens, outputs, _, _ in runs:
            numbers += sequence, start, len(tokens), outputs
            numbers += tokens
        fill = native("llama", "trimtab_fill_batch", ctypes.c_bool, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
        if not fill(self._batch, struct.pack(f"{len(numbers)}i", *numbers), len(runs)):
            raise GenerationError("llama.cpp's batch has no place for the tokens")
        self._process()

    def decode_tile(self, run: Run, position: int) -> None:
        """`position` is that of the tile's first cell."""
        assert run.tile is not None
        start, tile, picture = run.tile
        embeddings = picture.embeddings.result()
        batch = self._batch
        llama.llama_batch_ext_clear(batch)
        for offset, cell in enumerate(range(run.start - start, run.start - start + len(run.tokens))):
            row = embeddings[tile.rows[cell]]
            embedding = llama.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
            if llama.llama_batch_ext_add_embd(batch, run.slot, embedding) < 0:
                raise GenerationError(f"llama.cpp's batch has no place for a picture of {len(run.tokens)} tokens")
            llama.llama_batch_ext_set_pos(batch, offset, (ctypes.c_int32 * 4)(*tile.layout.position(position, cell)))
            llama.llama_batch_ext_set_output_logits(batch, offset, offset >= len(run.tokens) - run.outputs)
        llama.llama_set_causal_attn(self.handle, not tile.whole)
        try:
            self._process()
        finally:
            llama.llama_set_causal_attn(self.handle, True)

    def bytes_on(self, card: Card | None) -> int:
        """Of weights, caches and a pass's buffers. None is the host."""
        count = native("llama", "llama_device_bytes", ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
        return int(count(self.handle, card and card.handle))

    def close(self) -> None:
        self._free()

    def _process(self) -> None:
        if self._free_cores and (threads := self._free_cores.count()) != self._threads:
            llama.llama_set_n_threads(self.handle, threads, threads)
            self._threads = threads
        forget_errors()
        with self._weights.unchanged():
            status = llama.llama_process(self.handle, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status:
            cause = "the KV cache is full" if status == _NO_ROOM else last_error()
            raise GenerationError(f"llama.cpp could not evaluate the tokens: {cause}")


class Context(BaseContext):
    def __init__(self, weights: Weights, sequences: int, cells: int, batch: int, threads: int | None) -> None:
        params = llama.llama_context_default_params()
        params.n_ctx = padded(cells)
        params.n_seq_max = sequences
        params.n_batch = batch
        params.swa_full = False  # A sliding-window layer keeps little more than its window, as in llama-server.
        self.operations = OperationWatch()
        if not weights.on_gpu:
            self.operations.attach(params)
        size = f"a cache of {cells} tokens"
        advice = "Try fewer --gpu-layers or slots" if weights.on_gpu else "Try fewer slots"
        super().__init__(weights, params, threads, size, f"{advice}, or a smaller context.")
        self._memory = llama.llama_get_memory(self.handle)
        self._vocab_size = weights.vocab_size
        self._window = weights.window
        self._adapter: Adapter | None = None
        self.sequences = sequences
        self.rewinds = not (
            llama.llama_model_is_recurrent(weights.handle) or llama.llama_model_is_hybrid(weights.handle)
        )
        self.needs_checkpoints = bool(self._window) or not self.rewinds

    def evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        """Returns each run's logits, valid until the next call."""
        self.decode(runs)
        return self.logits_of(runs)

    def use(self, adapter: Adapter | None, handles: Mapping[str, object]) -> None:
        """For the passes to come."""
        if adapter != self._adapter:
            chosen = (llama.llama_adapter_lora_p_ctypes * 1)(adapter and handles[adapter.name])
            scales = (ctypes.c_float * 1)(adapter.scale if adapter else 0)
            llama.llama_set_adapters_lora(self.handle, chosen, bool(adapter), scales)
            self._adapter = adapter

    def logits_of(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        """They were the last pass."""
        return _ComingLogits(self.handle, tuple([run.outputs for run in runs]), self._vocab_size)

    def truncate(self, sequence: int, length: int, checkpoint: Checkpoint | None = None) -> int:
        """Returns how many tokens remain: `length` if it can, else the checkpoint's, else none."""
        if length and self._cut(sequence, length):
            return length
        if checkpoint and self._load(sequence, checkpoint.state) and self._cut(sequence, checkpoint.length):
            return checkpoint.length
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        return 0

    def copy(self, source: int, target: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        # llama.cpp never reuses a cell that two sequences share, and a window's cache has none to spare.
        if self._window and not self._load(target, self.save(source)):
            raise GenerationError(f"llama.cpp could not write a slot: {last_error()}")

    def save(self, sequence: int) -> NDArray[np.uint8]:
        """Only what cannot be cut back."""
        state = np.empty(llama.llama_state_seq_get_size_ext(self.handle, sequence, _PARTIAL), np.uint8)
        if not llama.llama_state_seq_get_data_ext(self.handle, _pointer(state), len(state), sequence, _PARTIAL):
            raise GenerationError(f"llama.cpp could not read a slot: {last_error()}")
        return state

    def _load(self, sequence: int, state: NDArray[np.uint8]) -> bool:
        return bool(llama.llama_state_seq_set_data_ext(self.handle, _pointer(state), len(state), sequence, _PARTIAL))

    def _cut(self, sequence: int, length: int) -> bool:
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            return False
        if not (self._window and self.rewinds):
            return True
        # Cells that had slid from the window may have been used again.
        first = llama.llama_memory_seq_pos_min(self._memory, sequence)
        return bool(0 <= first <= max(0, length + 1 - self._window))


class _ComingLogits(Sequence[NDArray[np.float32]]):
    """A matrix for each run. A GPU computes them meanwhile, and `llama_get_logits` waits for it."""

    def __init__(self, handle: object, heights: tuple[int, ...], columns: int) -> None:
        self._handle = handle
        self._heights = heights
        self._columns = columns

    def __len__(self) -> int:
        return len(self._heights)

    def __getitem__(self, index: Any) -> Any:
        return self._arrived()[index]

    def __iter__(self) -> Iterator[NDArray[np.float32]]:
        return iter(self._arrived())

    def _arrived(self) -> Sequence[NDArray[np.float32]]:
        address = ctypes.addressof(llama.llama_get_logits(self._handle).contents)
        return _matrices(address, self._heights, self._columns)


def cache_costs(weights: Weights) -> CacheCosts:
    """From two small contexts. Each is longer than any window, whose own cache is then the same in both."""
    shorter = padded(weights.window + 1)
    sizes = []
    for cells in (shorter, shorter + CELL_PADDING):
        with closing(Context(weights, 1, cells, batch=1, threads=1)) as context:
            sizes.append(llama.llama_cache_bytes(context.handle))
    cell = (sizes[1] - sizes[0]) // CELL_PADDING
    return CacheCosts(cell, state=sizes[0] - shorter * cell)


def _free(handle: object, batch: object, weights: Weights) -> None:
    """Takes the weights only to keep them alive, since they must outlast their context."""
    llama.llama_batch_ext_free(batch)
    llama.llama_free(handle)


@lru_cache(maxsize=64)
def _matrices(address: int, heights: tuple[int, ...], columns: int) -> Sequence[NDArray[np.float32]]:
    """Cached, since a forward pass empties the CPU's caches, which makes Python slow."""
    values: Any = (ctypes.c_float * (sum(heights) * columns)).from_address(address)
    rows = np.frombuffer(values, np.float32).reshape(-1, columns)
    if len(set(heights)) == 1:  # As one array, whose rows the sampler finds without a look at each.
        return cast(Sequence[NDArray[np.float32]], rows.reshape(len(heights), -1, columns))
    return np.split(rows, np.cumsum(heights[:-1], dtype=int))


def _pointer(state: NDArray[np.uint8]) -> object:
    return state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
