"""The llama.cpp engine."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trimtab.engines.llamacpp.weights import Weights, last_error, llama
from trimtab.engines.protocol import EngineOptions, Step
from trimtab.errors import GenerationError, ModelError

_CPU_CHUNK, _GPU_CHUNK = 128, 512  # Small enough that a long prompt does not stall the other slots.
_NO_ROOM = 1


class LlamaCppEngine:
    """When repeatable, flash attention is off and each slot has its own KV cache. The scheduler does the rest."""

    name = "llamacpp"

    def __init__(self, files: Sequence[Path], options: EngineOptions) -> None:
        self._weights = weights = Weights(files, gpu=options.device != "cpu", repack=not options.repeatable)
        if llama.llama_model_has_encoder(weights.handle) or llama.llama_model_is_diffusion(weights.handle):
            raise ModelError(f"{files[0].name} is not a causal language model")
        self.tokenizer, self.info, self.slots = weights.tokenizer, weights.info, options.slots
        self.context = options.context_for(llama.llama_model_n_ctx_train(weights.handle))
        self.chunk = _GPU_CHUNK if weights.on_gpu else _CPU_CHUNK

        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = -(-self.context // 256) * 256 * self.slots, self.slots
        # One micro-batch for each call, so that llama.cpp never splits off a lone token.
        params.n_batch = params.n_ubatch = capacity = max(self.chunk, self.slots)
        params.n_threads = params.n_threads_batch = options.thread_count()
        params.kv_unified = not options.repeatable
        params.offload_kqv = params.op_offload = weights.on_gpu
        if options.repeatable:
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = llama.llama_init_from_model(weights.handle, params)
        if not self._context:
            raise ModelError(
                f"llama.cpp cannot hold {self.slots} slots of {self.context} tokens: {last_error()}. "
                "Try fewer slots or a smaller context."
            )
        self._memory, self._shares_cells = llama.llama_get_memory(self._context), params.kv_unified
        self._batch = llama.llama_batch_init(capacity, 0, 1)
        self._capacity = capacity

    def prefill(self, slot: int, start: int, tokens: Sequence[int], *, every_row: bool = False) -> NDArray[np.float32]:
        steps = [Step(slot, start + offset, token) for offset, token in enumerate(tokens)]
        return self._evaluate(steps, len(steps) if every_row else 1)

    def decode(self, steps: Sequence[Step]) -> Sequence[NDArray[np.float32]]:
        return list(self._evaluate(steps, len(steps)))

    def truncate(self, slot: int, length: int) -> int:
        if length and llama.llama_memory_seq_rm(self._memory, slot, length, -1):
            return length
        llama.llama_memory_seq_rm(self._memory, slot, -1, -1)
        return 0

    def copy(self, source: int, target: int) -> None:
        self.truncate(target, 0)
        if self._shares_cells:
            llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)
            return
        # Between separate caches, seq_cp would copy the whole context's worth; a saved state is only what is used.
        size = llama.llama_state_seq_get_size(self._context, source)
        state = np.empty(size, np.uint8)
        pointer = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        saved = llama.llama_state_seq_get_data(self._context, pointer, size, source)
        if not saved or not llama.llama_state_seq_set_data(self._context, pointer, saved, target):
            raise GenerationError(f"llama.cpp could not copy a slot: {last_error()}")

    def close(self) -> None:
        if self._context:
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)
            self._context = None
            self._weights.close()

    def _evaluate(self, steps: Sequence[Step], outputs: int) -> NDArray[np.float32]:
        """Run one batch, and return the logits after its last `outputs` steps."""
        batch, vocab_size = self._batch, len(self.tokenizer)
        if not self._context or not 0 < len(steps) <= self._capacity:
            raise GenerationError(f"the engine is closed, or cannot take {len(steps)} tokens at once")
        for index, (slot, position, token) in enumerate(steps):
            if not (0 <= token < vocab_size and 0 <= slot < self.slots and 0 <= position < self.context):
                raise GenerationError(f"token {token} at position {position} of slot {slot} is out of range")
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, position, 1
            batch.seq_id[index][0], batch.logits[index] = slot, index >= len(steps) - outputs
        batch.n_tokens = len(steps)
        if status := llama.llama_decode(self._context, batch):
            cause = "the KV cache is full" if status == _NO_ROOM else last_error()
            raise GenerationError(f"llama.cpp could not evaluate the tokens: {cause}")
        address = ctypes.addressof(llama.llama_get_logits(self._context).contents)
        logits = (ctypes.c_float * (outputs * vocab_size)).from_address(address)
        return np.frombuffer(logits, np.float32).reshape(outputs, vocab_size)
