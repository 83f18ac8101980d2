"""An embedding model on llama.cpp: a GGUF file, or a BERT checkpoint that is imported as one."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.core.models import Runtime
from trimtab.errors import ModelError
from trimtab.local.engines import hub
from trimtab.local.engines.embedding.recipe import Recipe, module_files, read_recipe
from trimtab.local.engines.embedding.sources import checkpoint_folder, has_recipe
from trimtab.local.engines.llamacpp import library
from trimtab.local.engines.llamacpp.context import BaseContext
from trimtab.local.engines.llamacpp.importer import GGUF_TYPES, cached_import
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions, Run

_BATCH_SIZE = 32


class LlamaCppEmbedding:
    name = "llamacpp"

    def __init__(self, model: str, options: EngineOptions) -> None:
        self._tokenizer: Any = None  # A checkpoint's own. llama.cpp's WordPiece differs from it on some scripts.
        self.recipe = Recipe()
        if has_recipe(model):
            files = [self._import(checkpoint_folder(model), options.dtype, hub.title_of(model))]
        else:
            files = gguf_for(model, options.dtype)
        self._weights = weights = Weights(files, options.device)
        self.context = options.context_for(self.recipe.context or weights.trained_context)
        self.info = weights.info
        self._own_pooling = None if weights.pools else self.recipe.pooling  # Where llama.cpp does not pool.
        if not (weights.pools or self._own_pooling):
            raise ModelError(f"{model} is not an embedding model: it does not say how to pool its tokens")
        device = "gpu" if weights.on_gpu else "cpu"
        self.runtime = Runtime(self.name, library.build(), device, self.info.quantization)
        self._width: int = llama.llama_model_n_embd_out(weights.handle)
        self.dimensions = self._width * (len(self._own_pooling.modes) if self._own_pooling else 1)
        # The texts beside it in a pass move a vector's last bits.
        self.batch_size = 1 if options.repeatable and not weights.on_gpu else _BATCH_SIZE
        self._native = self._new_context(options.threads)

    def tokenize(self, text: str) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text).ids)
        return self._weights.encode(text, parse_special=True, add_special=True)

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        passes: list[list[Sequence[int]]] = [[]]
        for text in texts:
            if sum(map(len, passes[-1])) + len(text) > self.context:
                passes.append([])
            passes[-1].append(text)
        return np.concatenate([self._evaluate(together, prompt_length) for together in passes])

    def close(self) -> None:
        self._native.close()
        self._weights.close()

    def _import(self, folder: Path, dtype: str, title: str) -> Path:
        from trimtab.local.engines.embedding import bert

        recipe = read_recipe(folder)
        bert.check_importable(folder)
        self._tokenizer = _read_tokenizer(folder / "tokenizer.json")
        bert.check_tokenizer(folder, self._tokenizer)
        self.recipe = recipe.prepare(self._tokenizer)
        return cached_import(folder, GGUF_TYPES.get(dtype, "F16"), title, bert.write_gguf, module_files(folder))

    def _new_context(self, threads: int | None) -> BaseContext:
        params = llama.llama_context_default_params()
        params.embeddings = True
        # Every token attends to every other of its text, so a text cannot be split between passes.
        params.n_ctx = params.n_batch = max(self.context, self.batch_size)
        params.n_seq_max = self.batch_size
        return BaseContext(self._weights, params, threads, f"{self.context} tokens", "Try a smaller context.")

    def _evaluate(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        handle = self._native.handle
        if memory := llama.llama_get_memory(handle):  # Only a causal model has a cache.
            llama.llama_memory_clear(memory, False)
        self._native.decode([Run(sequence, 0, text, outputs=len(text)) for sequence, text in enumerate(texts)])
        if self._own_pooling:
            *starts, total = accumulate(map(len, texts))
            states = np.ctypeslib.as_array(llama.llama_get_embeddings(handle), (total, self._width))
            return np.array([self._own_pooling.pool(rows, prompt_length) for rows in np.split(states, starts)])
        rows = [llama.llama_get_embeddings_seq(handle, sequence) for sequence in range(len(texts))]
        return np.array([np.ctypeslib.as_array(row, (self.dimensions,)) for row in rows], np.float32)


def _read_tokenizer(path: Path) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {path}: {error}") from None
