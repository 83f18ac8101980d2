"""Reading a Hugging Face checkpoint, and deciding whether it is a plain Llama."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab.errors import ModelError, UnsupportedModelError

_INDEX = "model.safetensors.index.json"
CHECKPOINT_EXTRAS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    _INDEX,
)


def unsupported(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"only plain Llama checkpoints can be imported for llama.cpp, and {reason}. Use a GGUF build of the model "
        "(owner/name-GGUF:Q4_K_M), convert it with llama.cpp's convert_hf_to_gguf.py, or use --engine transformers."
    )


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ModelError(f"{path.parent} has no GGUF file, and no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    shards = read_json(folder / _INDEX, optional=True).get("weight_map", {})
    return sorted(set(shards.values())) or ["model.safetensors"]


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    base = {"rope_theta": config.get("rope_theta", 10000.0)}
    return base | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})


def check_config(config: Mapping[str, Any]) -> None:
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
