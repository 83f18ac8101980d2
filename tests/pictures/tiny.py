"""Projectors of a few thousand random weights, for the tiny models of `tests.engines.tiny`."""

from contextlib import closing

import gguf
import numpy as np

from tests.engines import tiny

_WIDTH = 32
_LAYER = {
    **{f"v.blk.0.attn_{name}.weight": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")},
    **{f"v.blk.0.{name}.bias": (_WIDTH,) for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_down")},
    **{f"v.{name}.{part}": (_WIDTH,) for name in ("blk.0.ln1", "blk.0.ln2", "post_ln") for part in ("weight", "bias")},
    "v.blk.0.ffn_up.weight": (64, _WIDTH),
    "v.blk.0.ffn_up.bias": (64,),
    "v.blk.0.ffn_down.weight": (_WIDTH, 64),
    "v.patch_embd.weight": (_WIDTH, 3, 14, 14),
}
_KINDS = {
    # A cell for each square of 28 pixels.
    "qwen2vl_merger": {
        "v.patch_embd.weight.1": (_WIDTH, 3, 14, 14),
        "mm.0.weight": (128, 128),
        "mm.0.bias": (128,),
        "mm.2.weight": (64, 128),
        "mm.2.bias": (64,),
    },
    # 196 cells that attend to each other, which are more than a chunk.
    "gemma3": {
        "v.patch_embd.bias": (_WIDTH,),
        "v.position_embd.weight": (196, _WIDTH),
        "mm.soft_emb_norm.weight": (_WIDTH,),
        "mm.input_projection.weight": (_WIDTH, 64),
    },
}
_SIZES = {
    "projection_dim": 64,
    "image_size": 196,
    "patch_size": 14,
    "projector.scale_factor": 1,
    "embedding_length": _WIDTH,
    "feed_forward_length": 64,
    "block_count": 1,
    "attention.head_count": 2,
}


def write_projector(path, kind):
    random = np.random.default_rng(0)
    with closing(gguf.GGUFWriter(path, "clip")) as writer:
        writer.add_bool("clip.has_vision_encoder", True)
        writer.add_string("clip.projector_type", kind)
        writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        for key in ("image_mean", "image_std"):
            writer.add_array(f"clip.vision.{key}", [0.5] * 3)
        for key, value in _SIZES.items():
            writer.add_uint32(f"clip.vision.{key}", value)
        for name, shape in (_LAYER | _KINDS[kind]).items():
            mean = len(shape) == 1 and name.endswith("weight")
            writer.add_tensor(name, random.normal(mean, shape[-1] ** -0.5, shape).astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def write_seeing(folder, architecture="qwen2vl", kind="qwen2vl_merger"):
    """A GGUF file, with a projector beside it."""
    path = tiny.write_gguf(folder, architecture)
    write_projector(folder / "mmproj-F32.gguf", kind)
    return path
