"""A sentence-transformers checkpoint that embeds or ranks, run by transformers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.embedding.pairs import form_of_tokenizer
from trimtab.local.engines.embedding.recipe import Recipe, read_recipe
from trimtab.local.engines.embedding.sources import checkpoint_folder
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.transformers.loading import (
    config_in,
    device_for,
    explained,
    info_of,
    load_network,
    runtime_on,
)
from trimtab.local.engines.transformers.sizing import encoder_bytes

_BATCH_SIZE = 32


def bytes_needed(model: str, options: EngineOptions) -> int:
    folder = checkpoint_folder(model)
    return encoder_bytes(folder, options, _batch_size(options) * options.context_for(read_recipe(folder).context))


def _batch_size(options: EngineOptions) -> int:
    """Padding and a batch's size move a vector's last bits."""
    return 1 if options.repeatable and device_for(options).type == "cpu" else _BATCH_SIZE


class TransformersEmbedding:
    name = "transformers"

    def __init__(self, model: str, options: EngineOptions) -> None:
        folder = checkpoint_folder(model)
        recipe = read_recipe(folder)
        self.context = options.context_for(recipe.context)
        self._pooling = recipe.pooling
        self._threads = options.thread_count()
        self._device = device_for(options)
        self.batch_size = _batch_size(options)
        with explained(folder):
            source: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=options.trust_remote_code
            )
            self._tokenizer = source.backend_tokenizer
            self.recipe = recipe.prepare(self._tokenizer)
        config = config_in(folder, options)
        takes_segments = recipe.ranks and "token_type_ids" in source.model_input_names
        self._segment_offset = len(source) if takes_segments else 0
        self.pair_form = form_of_tokenizer(self._tokenizer, self._segment_offset) if recipe.ranks else None
        with ExitStack() as stack:
            stack.enter_context(ACCOUNT.claim(bytes_needed(model, options), options.memory))
            self._network = load_network(folder, _class_for(config, recipe), self._device, options)
            self._resources = stack.pop_all()
        self._padding = source.pad_token_id or 0
        self.dimensions: int = self._network.config.hidden_size * len(self._pooling.modes) if self._pooling else 1
        self.info = info_of(self._network, folder)
        self.runtime = runtime_on(self._device, self.info)

    def tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        torch.set_num_threads(self._threads)
        width = max(map(len, texts))
        ids = torch.tensor([[*text, *[self._padding] * (width - len(text))] for text in texts], device=self._device)
        lengths = torch.tensor([len(text) for text in texts], device=self._device)
        mask = torch.arange(width, device=self._device) < lengths[:, None]
        with torch.inference_mode():
            if self._pooling is None:
                return self._logits(ids, mask)
            states = self._network(input_ids=ids, attention_mask=mask.long()).last_hidden_state.float()
            if self._pooling.sole_mode == "mean":  # On the device, since the commonest.
                return np.asarray(((states * mask[..., None]).sum(dim=1) / lengths[:, None]).cpu(), np.float32)
        by_text = zip(states.cpu().numpy(), texts, strict=True)
        return np.array([self._pooling.pool(rows[: len(text)], prompt_length) for rows, text in by_text])

    def close(self) -> None:
        self._network = None
        self._resources.close()

    def _logits(self, ids: torch.Tensor, mask: torch.Tensor) -> NDArray[np.float32]:
        offset = self._segment_offset
        inputs = {"input_ids": ids % offset, "token_type_ids": ids // offset} if offset else {"input_ids": ids}
        return np.asarray(self._network(**inputs, attention_mask=mask.long()).logits.float().cpu(), np.float32)


def _class_for(config: Any, recipe: Recipe) -> Any:
    if recipe.ranks:
        return transformers.AutoModelForSequenceClassification
    has_decoder = type(config).is_encoder_decoder or config.is_encoder_decoder
    return transformers.AutoModelForTextEncoding if has_decoder else transformers.AutoModel
