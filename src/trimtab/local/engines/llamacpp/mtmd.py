"""libmtmd, which cuts a picture into tiles, and encodes each into embeddings that a model takes in place of tokens."""

from __future__ import annotations

import ctypes
import importlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import GenerationError, ModelError
from trimtab.local.engines.llamacpp.cards import Card
from trimtab.local.engines.llamacpp.library import forget_errors, last_error, llama
from trimtab.local.engines.llamacpp.weights import Weights

mtmd: Any = importlib.import_module("trimtab_engine.mtmd_cpp")


class Chunk:
    """A tile. One that was cut from no pixels knows its size and positions, and cannot be encoded."""

    def __init__(self, borrowed: object) -> None:
        self.handle = mtmd.mtmd_input_chunk_copy(borrowed)
        weakref.finalize(self, mtmd.mtmd_input_chunk_free, self.handle).atexit = False
        self.cells: int = mtmd.mtmd_input_chunk_get_n_tokens(self.handle)
        self.advance: int = mtmd.mtmd_input_chunk_get_n_pos(self.handle)

    def position(self, start: int, cell: int) -> tuple[int, int, int, int]:
        """In llama.cpp's order. A model without M-RoPE reads only the first."""
        grid = mtmd.mtmd_input_chunk_get_tokens_image(self.handle)
        place = mtmd.mtmd_image_tokens_get_decoder_pos(grid, start, cell)
        return place.t, place.y, place.x, place.z


class Projector:
    """On a CPU, `on_node` is called with True before each node of an encoding, and with False after it.

    The encoding goes on for as long as that returns True.
    """

    def __init__(
        self, path: Path, weights: Weights, card: Card | None, threads: int, on_node: Callable[[bool], bool]
    ) -> None:
        on_log = llama.llama_log_callback()
        llama.llama_log_get(ctypes.byref(on_log), ctypes.byref(ctypes.c_void_p()))
        mtmd.mtmd_log_set(on_log, None)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu = card is not None
        params.device = card and card.handle
        params.n_threads = threads
        params.print_timings = params.warmup = False
        self._on_node = llama.ggml_backend_sched_eval_callback(lambda tensor, before, _: on_node(before))
        if card is None:
            params.cb_eval = self._on_node
        forget_errors()
        self._handle = mtmd.mtmd_init_from_file(os.fsencode(path), weights.handle, params)
        if not self._handle:
            raise ModelError(f"llama.cpp cannot load the projector {path}: {last_error()}")
        self.close = weakref.finalize(self, mtmd.mtmd_free, self._handle)
        self.close.atexit = False
        if not mtmd.mtmd_support_vision(self._handle):
            raise ModelError(f"the projector {path} is not for pictures")
        self.is_causal = not mtmd.mtmd_decode_use_non_causal(self._handle, None)
        self._width = llama.llama_model_n_embd_inp(weights.handle)

    def cut(self, size: tuple[int, int], rgb: bytes | None = None) -> list[int | Chunk]:
        """A picture's tiles, among the tokens that frame them. No text goes in, so none can pose as a marker."""
        pixels = ctypes.cast(ctypes.c_char_p(rgb), ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(*size, pixels)
        chunks = mtmd.mtmd_input_chunks_init()
        try:
            part = ctypes.pointer(mtmd.mtmd_input_part(None, bitmap))
            if mtmd.mtmd_tokenize_from_parts(self._handle, chunks, ctypes.byref(part), 1, False):
                raise GenerationError(f"llama.cpp could not cut up a picture: {last_error()}")
            count = mtmd.mtmd_input_chunks_size(chunks)
            return [piece for index in range(count) for piece in _pieces(mtmd.mtmd_input_chunks_get(chunks, index))]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)

    def encode(self, chunk: Chunk) -> NDArray[np.float32]:
        """Alone, so that no other tile changes its last bits."""
        batch = mtmd.mtmd_batch_init(self._handle)
        try:
            if mtmd.mtmd_batch_add_chunk(batch, chunk.handle) or mtmd.mtmd_batch_encode(batch):
                raise GenerationError(f"llama.cpp could not encode a picture: {last_error()}")
            rows = mtmd.mtmd_batch_get_output_embd(batch, chunk.handle)
            return np.ctypeslib.as_array(rows, (chunk.cells, self._width)).copy()
        finally:
            mtmd.mtmd_batch_free(batch)


def _pieces(chunk: object) -> list[int | Chunk]:
    if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
        return [Chunk(chunk)]
    count = ctypes.c_size_t()
    tokens = mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
    return list(tokens[: count.value])
