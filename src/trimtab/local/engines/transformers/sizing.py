"""How much memory a model takes on transformers. A GPU's memory is not in the account."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trimtab.local.engines.account import (
    ACCOUNT,
    HIDDEN_VALUE_BYTES,
    SHARE_ALONE,
    VOCABULARY_TOKEN_BYTES,
    Need,
    context_within,
)
from trimtab.local.engines.checkpoint_sizes import TORCH_BYTES, tensor_sizes
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.transformers.loading import config_in, device_for, trained_context

LARGEST_CHUNK = 1024
_CACHE_COPIES = 3  # While slots are joined in a batch: their own, those padded, and the batch's.


def language_need(folder: Path, options: EngineOptions, room: float, share: float) -> Need:
    """Each slot may fill its context. By default it is the model's own, as far as all fit in a `share` of `room`."""
    config = config_in(folder, options)
    if device_for(options).type != "cpu":
        options.context_for(trained_context(config))  # It refuses one that is too long.
        return Need(0)
    return _need(folder, config, options, room, share)


def context_on_gpu(folder: Path, options: EngineOptions, device: torch.device) -> int:
    """Caches grow only as they fill, so a card that could not hold them all full still gets the usual default."""
    config = config_in(folder, options)
    usual = options.context_for(trained_context(config))
    if device.type != "cuda":
        return usual
    if options.dtype == "auto" and config.dtype in (torch.float16, torch.bfloat16):
        options = replace(options, dtype="float16")
    free, total = torch.cuda.mem_get_info(device)
    fitted = _need(folder, config, options, min(free, total / ACCOUNT.models), SHARE_ALONE).context
    return max(usual, fitted or 0)


def encoder_bytes(folder: Path, options: EngineOptions, tokens_at_once: int) -> int:
    if device_for(options).type != "cpu":
        return 0
    return _fixed_bytes(folder, config_in(folder, options).get_text_config(), options, tokens_at_once)


def _need(folder: Path, config: Any, options: EngineOptions, room: float, share: float) -> Need:
    text = config.get_text_config(decoder=True)
    fixed = _fixed_bytes(folder, text, options, LARGEST_CHUNK)
    token = _CACHE_COPIES * options.slots * _cached_values(text) * _value_bytes(options)
    context = context_within(share * (room - fixed) / max(token, 1), options, trained_context(config))
    return Need(fixed + context * token, context)


def _fixed_bytes(folder: Path, config: Any, options: EngineOptions, tokens_at_once: int) -> int:
    weights = sum(tensor_sizes(folder)) * _value_bytes(options)
    buffers = tokens_at_once * _size(config, "hidden_size") * HIDDEN_VALUE_BYTES
    return TORCH_BYTES + weights + buffers + _size(config, "vocab_size") * VOCABULARY_TOKEN_BYTES


def _cached_values(config: Any) -> int:
    """A token's keys and values, as if every layer attended."""
    heads = _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim") or _size(config, "hidden_size") // max(heads, 1)
    return 2 * _size(config, "num_hidden_layers") * (_size(config, "num_key_value_heads") or heads) * head_size


def _value_bytes(options: EngineOptions) -> int:
    size: int = getattr(torch, options.dtype.replace("auto", "float32")).itemsize
    return size


def _size(config: Any, name: str) -> int:
    """0 in a family that has no such size. Some give one for each layer."""
    value = getattr(config, name, None) or 0
    return int(max(value) if isinstance(value, list | tuple) else value)
