"""A sentence-transformers checkpoint, run by transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from trimtab.core.models import Runtime
from trimtab.local.engines.embedding.recipe import read_recipe
from trimtab.local.engines.embedding.sources import checkpoint_folder
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.transformers.loading import BUILD, device_for, explained, info_of, load_network

_BATCH_SIZE = 32


class TransformersEmbedding:
    name = "transformers"

    def __init__(self, model: str, options: EngineOptions) -> None:
        folder = checkpoint_folder(model)
        recipe = read_recipe(folder)
        self.context = options.context_for(recipe.context)
        assert recipe.pooling
        self._pooling = recipe.pooling
        self._threads = options.thread_count()
        self._device = device_for(options.device)
        # Padding and a batch's size move a vector's last bits.
        self.batch_size = 1 if options.repeatable and self._device.type == "cpu" else _BATCH_SIZE
        trusted = options.trust_remote_code
        with explained(folder):
            source: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            self._tokenizer = source.backend_tokenizer
            self.recipe = recipe.prepare(self._tokenizer)
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        has_decoder = type(config).is_encoder_decoder or config.is_encoder_decoder
        auto = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
        self._network = load_network(folder, auto, self._device, options)
        self._padding = source.pad_token_id or 0
        self.dimensions: int = self._network.config.hidden_size * len(self._pooling.modes)
        self.info = info_of(self._network, folder)
        self.runtime = Runtime(self.name, BUILD, str(self._device), self.info.quantization)

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        torch.set_num_threads(self._threads)
        width = max(map(len, texts))
        ids = torch.tensor([[*text, *[self._padding] * (width - len(text))] for text in texts], device=self._device)
        lengths = torch.tensor([len(text) for text in texts], device=self._device)
        mask = torch.arange(width, device=self._device) < lengths[:, None]
        with torch.inference_mode():
            states = self._network(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
            if self._pooling.sole_mode == "mean":  # On the device, since the commonest.
                return np.asarray(((states * mask[..., None]).sum(dim=1) / lengths[:, None]).cpu(), np.float32)
        by_text = zip(states.cpu().numpy(), texts, strict=True)
        return np.array([self._pooling.pool(rows[: len(text)], prompt_length) for rows, text in by_text])

    def close(self) -> None:
        self._network = None
