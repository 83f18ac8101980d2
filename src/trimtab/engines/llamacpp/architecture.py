"""Whether a checkpoint is a plain Llama, which is all that the import takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trimtab.engines.checkpoint import read_json, weight_files
from trimtab.errors import ModelError, UnsupportedModelError, brief

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_DERIVED = ("num_key_value_heads", "head_dim")  # From the others, where they are not given.


def unsupported(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"only plain Llama checkpoints can be imported for llama.cpp, and {reason}. Use a GGUF build of the model "
        "(owner/name-GGUF:Q4_K_M), convert it with llama.cpp's convert_hf_to_gguf.py, or use --engine transformers."
    )


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    base = {"rope_theta": config.get("rope_theta", 10000.0)}
    return base | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})


def check_importable(folder: Path, names: Collection[str]) -> None:
    """`names` are the checkpoint's files, of which `folder` need only have the settings so far."""
    _check_config(read_json(folder / "config.json"))
    for name in (*weight_files(folder), "tokenizer.json"):
        if name not in names:
            raise unsupported(f"this one has no {name}")


def _check_config(config: Mapping[str, Any]) -> None:
    if config.get("architectures") != ["LlamaForCausalLM"]:
        raise unsupported(f"this is {', '.join(config.get('architectures') or ['of no stated architecture'])}")
    rope = rope_of(config)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise unsupported(f"this one has {kind} rope scaling")
    plain = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
        "quantization_config": None,
    }
    for key, expected in plain.items():
        if config.get(key, expected) != expected:
            raise unsupported(f"this one sets {key}")
    sizes = {key: config.get(key) for key in _SIZES} | {
        key: config[key] for key in _DERIVED if config.get(key) is not None
    }
    for key, value in sizes.items():
        if type(value) is not int or not 0 < value < 2**31:
            raise ModelError(f"config.json must give {key} as a positive integer, not {brief(value)}")
