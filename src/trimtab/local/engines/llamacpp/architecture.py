"""Whether a checkpoint is a plain Llama, which is imported without PyTorch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trimtab.errors import ModelError, UnsupportedModelError, brief
from trimtab.local.engines.checkpoint import read_json, weight_files

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")  # They follow from the others where they are not given.
_PLAIN_SETTINGS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}


def unsupported(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"llama.cpp cannot run this checkpoint, since {reason}. "
        "Use a GGUF build of the model (owner/name-GGUF:Q4_K_M), or --engine transformers."
    )


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    base = {"rope_theta": config.get("rope_theta", 10000.0)}
    return base | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})


def is_plain_llama(folder: Path, names: Collection[str]) -> bool:
    """`names` are the checkpoint's files, of which `folder` need only have the settings so far."""
    config = read_json(folder / "config.json")
    if config.get("architectures") != ["LlamaForCausalLM"]:
        return False
    rope = rope_of(config)
    return (
        rope.get("rope_type", rope.get("type", "default")) == "default"
        and all(config.get(key, plain) == plain for key, plain in _PLAIN_SETTINGS.items())
        and all(name in names for name in (*weight_files(folder), "tokenizer.json"))
    )


def check_sizes(config: Mapping[str, Any]) -> None:
    for key in (*_SIZES, *_OPTIONAL_SIZES):
        value = config.get(key)
        if value is None and key in _OPTIONAL_SIZES:
            continue
        if type(value) is not int or not 0 < value < 2**31:
            raise ModelError(f"config.json must give {key} as a positive integer, not {brief(value)}")


def add_sizes(writer: Any, config: Mapping[str, Any]) -> None:
    """Give a `GGUFWriter` those that every transformer's config.json has."""
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
