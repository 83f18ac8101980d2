"""Writing a Llama checkpoint's settings and tensors as GGUF, one tensor in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for.
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import generation_config, read_json, weight_files
from trimtab.local.engines.llamacpp.architecture import add_sizes, check_sizes, rope_of, unsupported
from trimtab.local.engines.llamacpp.file_types import file_type_name
from trimtab.local.engines.llamacpp.vocabulary import checked_vocabulary
from trimtab.local.engines.llamacpp.weights import GENERATION_CONFIG_KEY

_FLOAT_TYPES = ("F32", "F16", "BF16")
_Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class _Tensor:
    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> NDArray[np.float32]:
        with safe_open(self.path, "numpy") as file:
            return np.asarray(file.get_tensor(self.name), np.float32)

    def target_type(self, wanted: _Type) -> _Type:
        if len(self.shape) == 1:
            return _Type.F32
        block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
        fills_blocks = self.shape[-1] % block_size == 0
        return wanted if fills_blocks else _Type.F16


def write_gguf(folder: Path, target: Path, kind: str, title: str) -> None:
    config = read_json(folder / "config.json")
    check_sizes(config)
    tensors = _named_tensors(folder, config)
    _check_shapes(folder, tensors, config)
    wanted = gguf.GGMLQuantizationType[kind]
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _describe(writer, config)
        checked_vocabulary(folder, config, scratch=target).write_to(writer)
        writer.add_string(GENERATION_CONFIG_KEY, json.dumps(generation_config(folder)))
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType[file_type_name(kind)])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_header(writer, tensors, wanted)
    _append_tensors(target, tensors, config, wanted, title)


def _kv_heads(config: Mapping[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _check_shapes(folder: Path, tensors: Mapping[str, _Tensor], config: Mapping[str, Any]) -> None:
    """Here, since llama.cpp would blame the imported file, or quietly tie an output layer that is missing."""
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    queries = config["num_attention_heads"] * _head_size(config)
    keys = _kv_heads(config) * _head_size(config)
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }
    shapes = {f"blk.{index}.{name}": layer[name] for index in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"token_embd": (config["vocab_size"], hidden), "output_norm": (hidden,)}
    if "output.weight" in tensors or not config.get("tie_word_embeddings"):
        shapes["output"] = shapes["token_embd"]
    for name, shape in shapes.items():
        tensor = tensors.get(f"{name}.weight")
        if tensor is None:
            raise ModelError(f"{folder} lacks the tensor {name}.weight, which its config.json calls for")
        if tensor.shape != shape:
            raise ModelError(
                f"{tensor.name} in {folder} has the shape {tensor.shape}, but config.json makes it {shape}"
            )


def _describe(writer: gguf.GGUFWriter, config: Mapping[str, Any]) -> None:
    head_size = _head_size(config)
    add_sizes(writer, config)
    writer.add_head_count_kv(_kv_heads(config))
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(float(rope_of(config)["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))


def _named_tensors(folder: Path, config: Mapping[str, Any]) -> dict[str, _Tensor]:
    """By their names in GGUF."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for file in weight_files(folder):
        for tensor in _tensors_in(folder / file):
            if tensor.name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes it.
                continue
            name = names.get_name(tensor.name, try_suffixes=(".weight",))
            if name is None or tensor.dtype not in _FLOAT_TYPES:
                raise unsupported(f"it has a {tensor.dtype} tensor {tensor.name}")
            tensors[name] = tensor
    return tensors


def _tensors_in(path: Path) -> list[_Tensor]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            return [_Tensor(name, path, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def _write_header(writer: gguf.GGUFWriter, tensors: Mapping[str, _Tensor], wanted: _Type) -> None:
    for name, tensor in tensors.items():
        kind = tensor.target_type(wanted)
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _append_tensors(
    target: Path, tensors: Mapping[str, _Tensor], config: Mapping[str, Any], wanted: _Type, title: str
) -> None:
    """Not through the writer, whose `ndarray.tofile` can lose its last bytes on a full disk without an error."""
    rotated_heads = {"attn_q": config["num_attention_heads"], "attn_k": _kv_heads(config)}
    with target.open("ab") as file:
        for name in track(tensors, f"Importing {title}", console=Console(stderr=True)):
            values = tensors[name].read()
            role = name.split(".")[-2]  # As in blk.0.attn_q.weight.
            if role in rotated_heads:
                values = _interleaved(values, rotated_heads[role])
            _pad(file)
            file.write(np.ascontiguousarray(gguf.quantize(values, tensors[name].target_type(wanted))).data)
        _pad(file)


def _interleaved(values: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """transformers rotates each head's two halves against each other; llama.cpp rotates neighbours."""
    return values.reshape(heads, 2, -1, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)


def _pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
