"""A sentence-transformers checkpoint, run by transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from trimtab.engines.checkpoint import weight_paths
from trimtab.engines.embedding.recipe import checkpoint_folder, read_recipe
from trimtab.engines.protocol import EngineOptions, ModelInfo, Runtime
from trimtab.engines.transformers.loading import device_for, explained

_BATCH_SIZE = 32


class TransformersEmbedding:
    name = "transformers"

    def __init__(self, model: str, options: EngineOptions) -> None:
        folder = checkpoint_folder(model)
        recipe = read_recipe(folder)
        self.context = options.context_for(recipe.context)
        self._pooling = recipe.pooling
        self._threads = options.thread_count()
        self._device = device_for(options.device)
        on_cpu = self._device.type == "cpu"
        # Padding and a batch's size move a vector's last bits.
        self.batch_size = 1 if options.repeatable and on_cpu else _BATCH_SIZE
        dtype = "float32" if options.dtype == "auto" and on_cpu else options.dtype
        trusted = options.trust_remote_code
        with explained(folder):
            source: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            self._tokenizer = recipe.prepared(source.backend_tokenizer)
            network: Any = transformers.AutoModel.from_pretrained(folder, dtype=dtype, trust_remote_code=trusted)
            self._network = network.to(self._device).eval()
        self._padding = source.pad_token_id or 0
        self.dimensions: int = network.config.hidden_size
        self.info = ModelInfo(
            architecture=network.config.model_type,
            quantization=str(network.dtype).removeprefix("torch."),
            parameters=network.num_parameters(),
            files=weight_paths(folder),
        )
        build = f"transformers {transformers.__version__}, torch {torch.__version__}"
        self.runtime = Runtime(self.name, build, str(self._device), self.info.quantization)

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        torch.set_num_threads(self._threads)
        width = max(map(len, texts))
        ids = torch.tensor([[*text, *[self._padding] * (width - len(text))] for text in texts], device=self._device)
        lengths = torch.tensor([len(text) for text in texts], device=self._device)
        mask = torch.arange(width, device=self._device) < lengths[:, None]
        with torch.inference_mode():
            states = self._network(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
            if self._pooling == "mean":
                pooled = (states * mask[..., None]).sum(dim=1) / lengths[:, None]
            elif self._pooling == "cls":
                pooled = states[:, 0]
            else:
                pooled = states[torch.arange(len(texts)), lengths - 1]
        return np.asarray(pooled.cpu(), np.float32)

    def close(self) -> None:
        self._network = None
