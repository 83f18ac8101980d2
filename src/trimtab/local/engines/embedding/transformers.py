"""A sentence-transformers checkpoint, run by transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from trimtab.core.models import ModelInfo, Runtime
from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import weight_paths
from trimtab.local.engines.embedding.recipe import read_recipe
from trimtab.local.engines.embedding.sources import checkpoint_folder
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.transformers.loading import detach_from_files, device_for, explained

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
        on_cpu = self._device.type == "cpu"
        # Padding and a batch's size move a vector's last bits.
        self.batch_size = 1 if options.repeatable and on_cpu else _BATCH_SIZE
        dtype = "float32" if options.dtype == "auto" and on_cpu else options.dtype
        trusted = options.trust_remote_code
        with explained(folder):
            source: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
            self._tokenizer = source.backend_tokenizer
            self.recipe = recipe.prepare(self._tokenizer)
            network = _load_network(folder, dtype, trusted=trusted)
            self._network = detach_from_files(network.to(self._device).eval())
        self._padding = source.pad_token_id or 0
        self.dimensions: int = network.config.hidden_size * len(self._pooling.modes)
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


def _load_network(folder: Path, dtype: str, *, trusted: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    has_decoder = type(config).is_encoder_decoder or config.is_encoder_decoder
    auto: Any = transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
    network, report = auto.from_pretrained(folder, dtype=dtype, trust_remote_code=trusted, output_loading_info=True)
    # transformers would fill them with random numbers. BERT's pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise ModelError(f"{folder} lacks {len(missing)} of its model's tensors, such as {missing[0]}")
    return network
