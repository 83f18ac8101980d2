"""Importing a PEFT folder as a GGUF adapter. It needs neither PyTorch nor the base model's checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trimtab.core.fingerprint import digest
from trimtab.errors import ModelError
from trimtab.local.engines import hub
from trimtab.local.engines.checkpoint import read_json

if TYPE_CHECKING:
    from trimtab.local.engines.llamacpp.weights import Weights

PEFT_FILES = _CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
BASE_KEY = "general.base_model.0.name"
# The architectures whose matrices are the checkpoint's own, with whether llama.cpp pairs up the rows for RoPE.
_PAIRS_ROWS = {
    **dict.fromkeys(("llama", "granite", "smollm3"), True),
    **dict.fromkeys(("qwen2", "qwen3", "gemma3"), False),
}
_HEADS_KEYS = {"attn_q": "head_count", "attn_k": "head_count_kv"}
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters")
_FACTOR = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<factor>[AB])\.weight")
_OTHERWISE = "Merge it into the model, or convert it with llama.cpp's convert_lora_to_gguf.py."


def import_adapter(folder: Path, weights: Weights) -> Path:
    from trimtab.local.engines.llamacpp.importer import cached_import

    architecture = weights.info.architecture
    if missing := [name for name in PEFT_FILES if not (folder / name).is_file()]:
        raise ModelError(f"{folder} has no {missing[0]}")
    if architecture not in _PAIRS_ROWS:
        raise ModelError(f"a PEFT folder cannot be imported for a {architecture} model. {_OTHERWISE}")
    keys = _HEADS_KEYS if _PAIRS_ROWS[architecture] else {}
    counts = {matrix: weights.metadata(f"{architecture}.attention.{key}") for matrix, key in keys.items()}
    heads = {matrix: int(count or counts["attn_q"] or 0) for matrix, count in counts.items()}
    layers = int(weights.metadata(f"{architecture}.block_count") or 0)
    write = partial(_write, architecture=architecture, layers=layers, heads=heads)
    return cached_import(
        folder, f"lora-{digest([architecture, layers, heads])}", hub.title_of(str(folder)), write, PEFT_FILES
    )


def _write(
    folder: Path, target: Path, kind: str, title: str, *, architecture: str, layers: int, heads: Mapping[str, int]
) -> None:
    import gguf

    config = read_json(folder / _CONFIG)
    if config.get("peft_type") != "LORA" or any(map(config.get, _VARIANTS)):
        variant = next(filter(config.get, _VARIANTS), f"peft_type={config.get('peft_type')!r}")
        raise ModelError(f"it is no plain LoRA ({variant}). Merge it into the model.")
    [known] = [each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    matrices = gguf.get_tensor_name_map(known, layers)
    with closing(gguf.GGUFWriter(target, architecture)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_string(BASE_KEY, str(config.get("base_model_name_or_path") or ""))
        for module, (down, up) in _factors(folder / _TENSORS).items():
            matrix = matrices.get_name(module.replace("language_model.", ""))
            if matrix is None:
                raise ModelError(f"it changes {module}, which this model lacks: it may be for another base model")
            if count := heads.get(matrix.rpartition(".")[2]):
                up = _with_rows_paired(up, count)
            writer.add_tensor(f"{matrix}.weight.lora_a", down)
            writer.add_tensor(f"{matrix}.weight.lora_b", up * np.float32(_scale(config, module, rank=len(down))))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _factors(path: Path) -> dict[str, tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """A and B, by module. Where B is all zeros, as for a vision tower that saw no picture, nothing changes."""
    import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16.
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    pairs: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name, tensor in sorted(tensors.items()):
        if not (named := _FACTOR.fullmatch(name)):
            raise ModelError(f"it holds {name}, which is no factor of a linear layer. Merge it into the model.")
        pairs.setdefault(named["module"], {})[named["factor"]] = tensor.astype(np.float32)
    if not pairs or any(len(pair) < 2 for pair in pairs.values()):
        raise ModelError(f"{path} lacks some of its tensors")
    changed = {module: pair for module, pair in pairs.items() if pair["B"].any()} or pairs
    return {module: (pair["A"], pair["B"]) for module, pair in changed.items()}


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, config.get("lora_alpha", 8))) / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _with_rows_paired(rows: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """transformers rotates each head's two halves against each other, and llama.cpp its neighbouring rows."""
    if len(rows) % (2 * heads):
        raise ModelError("its attention has another shape, so it is for another base model")
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
