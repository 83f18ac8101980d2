"""The modules of a sentence-transformers checkpoint that follow its network, in NumPy, for both engines."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import SAFETENSORS, read_json

Floats: TypeAlias = NDArray[np.float32]
Layer: TypeAlias = Callable[[Floats], Floats]  # From a row for each text to another.

# Each mode, with its flag in older files. Those join the modes' vectors in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_POOLING_KEYS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
_DENSE_KEYS = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
_ON_THE_POOLED_VECTOR = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": lambda values: (1 + np.tanh(values / 2)) / 2,
    "SiLU": lambda values: values * (1 + np.tanh(values / 2)) / 2,
    "GELU": lambda values: values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2,
}
_LAYER_NORM_EPSILON = 1e-5


def check_settings(path: Path, settings: Mapping[str, Any], handled: set[str], usual: Mapping[str, Any]) -> None:
    """Any other setting might change a vector, so it must be empty or have its `usual` value."""
    for key, value in settings.items():
        if key not in handled and value not in (None, {}, usual.get(key)):
            raise ModelError(f"{path} sets {key} to {value!r}, which Trimtab cannot follow")


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    includes_prompt: bool = True

    @property
    def sole_mode(self) -> str | None:
        """The mode, if there is one and it takes all of a text's tokens. An engine may have its own kernel for that."""
        return self.modes[0] if len(self.modes) == 1 and self.includes_prompt else None

    def pool(self, states: Floats, prompt_length: int) -> Floats:
        """One vector, from a row for each of a text's tokens."""
        start = 0 if self.includes_prompt else prompt_length
        return np.concatenate([_pooled(mode, states[start:], start) for mode in self.modes], dtype=np.float32)


def _pooled(mode: str, states: Floats, start: int) -> Any:
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(axis=0)
        case "mean":
            return states.mean(axis=0, dtype=np.float64)
        case "mean_sqrt_len_tokens":
            return states.sum(axis=0, dtype=np.float64) / math.sqrt(len(states))
        case _:
            return np.average(states, axis=0, weights=np.arange(len(states)) + start + 1)


def read_pooling(folder: Path) -> Pooling:
    path = folder / "config.json"
    config = read_json(path)
    check_settings(path, config, {*_POOLING_KEYS, *_POOLING_FLAGS.values()}, {})
    flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not set(modes) <= _POOLING_FLAGS.keys():
        raise ModelError(f"{path} asks for the pooling {named}; Trimtab has {', '.join(_POOLING_FLAGS)}")
    return Pooling(modes, bool(config.get("include_prompt", True)))


def normalize(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit


def _read_normalize(folder: Path) -> Layer:
    path = folder / "config.json"
    check_settings(path, read_json(path, optional=True), set(), _ON_THE_POOLED_VECTOR)
    return normalize


def _read_dense(folder: Path) -> Layer:
    path = folder / "config.json"
    config = read_json(path)
    check_settings(path, config, _DENSE_KEYS, _ON_THE_POOLED_VECTOR)
    name = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = _ACTIVATIONS.get(name.rpartition(".")[2])
    if activation is None or not name.startswith("torch."):
        raise ModelError(f"{path} asks for the activation {name}; Trimtab has torch's {', '.join(_ACTIVATIONS)}")
    weight = _read_tensor(folder, "linear.weight")
    bias = _read_tensor(folder, "linear.bias") if config.get("bias", True) else 0
    has_residual = config.get("use_residual")
    changes_width = weight.shape[0] != weight.shape[-1]
    projection = _read_tensor(folder, "residual.weight") if has_residual and changes_width else None

    def dense(vectors: Floats) -> Floats:
        output = activation(_times(vectors, weight) + bias)
        if has_residual:
            output += vectors if projection is None else _times(vectors, projection)
        return np.asarray(output, np.float32)

    return dense


def _times(vectors: Floats, weight: Floats) -> Any:
    """Not by BLAS, whose last bits depend on its threads and on the number of rows."""
    return np.einsum("ti,oi->to", vectors, weight)


def _read_layer_norm(folder: Path) -> Layer:
    weight = _read_tensor(folder, "norm.weight")
    bias = _read_tensor(folder, "norm.bias")

    def layer_norm(vectors: Floats) -> Floats:
        spread = np.sqrt(vectors.var(axis=1, keepdims=True) + _LAYER_NORM_EPSILON)
        return np.asarray((vectors - vectors.mean(axis=1, keepdims=True)) / spread * weight + bias, np.float32)

    return layer_norm


def _read_tensor(folder: Path, name: str) -> Floats:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(folder / SAFETENSORS, "numpy") as file:
            return np.array(file.get_tensor(name), np.float32)
    except (OSError, SafetensorError, TypeError) as error:
        raise ModelError(f"cannot read {name} from {folder / SAFETENSORS}: {error}") from None


LAYER_READERS = {"Dense": _read_dense, "LayerNorm": _read_layer_norm, "Normalize": _read_normalize}
