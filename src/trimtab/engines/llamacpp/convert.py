"""Writing a Llama checkpoint's settings and tensors as GGUF, one tensor in memory at a time."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError, safe_open

from trimtab.engines.checkpoint import read_json, weight_files
from trimtab.engines.llamacpp.architecture import rope_of, unsupported
from trimtab.engines.llamacpp.vocabulary import checked_vocabulary
from trimtab.engines.llamacpp.weights import GENERATION_CONFIG_KEY
from trimtab.errors import ModelError

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_Type = gguf.GGMLQuantizationType


@dataclass(frozen=True)
class _Tensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> NDArray[np.float32]:
        stored = np.fromfile(self.path, _STORED_AS[self.dtype], int(np.prod(self.shape)), offset=self.offset)
        if self.dtype == "BF16":  # The high half of a float32, and a type that NumPy lacks.
            stored = (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(self.shape)

    def target_type(self, wanted: _Type) -> _Type:
        if len(self.shape) == 1:
            return _Type.F32
        return _Type.F16 if self.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def write_gguf(folder: Path, target: Path, kind: str, title: str) -> None:
    config = read_json(folder / "config.json")
    tensors = _named_tensors(folder, config)
    _check_shapes(folder, tensors, config)
    wanted = gguf.GGMLQuantizationType[kind]
    with closing(gguf.GGUFWriter(target, "llama")) as writer:
        _describe(writer, config)
        checked_vocabulary(folder, config, scratch=target).write_to(writer)
        generation = read_json(folder / "generation_config.json", optional=True)
        writer.add_string(GENERATION_CONFIG_KEY, json.dumps({"eos_token_id": config.get("eos_token_id")} | generation))
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _write_header(writer, tensors, wanted)
    _append_tensors(target, tensors, config, wanted, title)


def _heads(config: Mapping[str, Any]) -> tuple[int, int]:
    return config["num_attention_heads"], config.get("num_key_value_heads") or config["num_attention_heads"]


def _head_size(config: Mapping[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _check_shapes(folder: Path, tensors: Mapping[str, _Tensor], config: Mapping[str, Any]) -> None:
    """Here, since llama.cpp would blame the imported file, or quietly tie an output layer that is missing."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    queries, keys = (heads * _head_size(config) for heads in _heads(config))
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (hidden,)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, hidden)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, hidden)),
        "attn_q": (queries, hidden),
        "attn_output": (hidden, queries),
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
    (heads, kv_heads), head_size = _heads(config), _head_size(config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(float(rope_of(config)["rope_theta"]))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))


def _named_tensors(folder: Path, config: Mapping[str, Any]) -> dict[str, _Tensor]:
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    for tensor in (tensor for file in weight_files(folder) for tensor in _index(folder / file)):
        if not tensor.name.endswith("rotary_emb.inv_freq"):
            name = names.get_name(tensor.name, try_suffixes=(".weight",))
            if name is None or tensor.dtype not in _STORED_AS:
                raise unsupported(f"this one has a {tensor.dtype} tensor {tensor.name}")
            tensors[name] = tensor
    return tensors


def _index(path: Path) -> list[_Tensor]:
    """The library checks the file, but cannot hand bfloat16 to NumPy; so the offsets come from the header."""
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    return [
        _Tensor(name, path, 8 + size + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
        if name != "__metadata__"
    ]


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
    heads = dict(zip(("attn_q", "attn_k"), _heads(config), strict=True))
    with target.open("ab") as file:
        for name in track(tensors, f"Importing {title}", console=Console(stderr=True)):
            values = tensors[name].read()
            if count := heads.get(name.split(".")[-2]):
                # transformers rotates each head's two halves against each other; llama.cpp rotates neighbours.
                values = values.reshape(count, 2, -1, values.shape[-1]).swapaxes(1, 2).reshape(values.shape)
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            file.write(np.ascontiguousarray(gguf.quantize(values, tensors[name].target_type(wanted))).data)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
