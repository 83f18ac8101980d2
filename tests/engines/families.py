"""Tiny GGUF files of the families whose logits are the same on every processor."""

from contextlib import closing

import gguf
import numpy as np

from tests.engines import tiny
from trimtab.local.engines.llamacpp.vocabulary import checked_vocabulary

WIDTH, HEAD, KEYS, EXPERTS = 256, 64, 128, 4  # K-quants need rows of 256.
SETTINGS = {
    "context_length": 1024,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "block_count": 2,
    "attention.head_count": WIDTH // HEAD,
    "attention.head_count_kv": KEYS // HEAD,
    "attention.layer_norm_rms_epsilon": 1e-6,
}


def weights(shape, *names):
    return {f"{name}.weight": shape for name in names}


ATTENTION = (
    weights((WIDTH,), "attn_norm", "ffn_norm")
    | weights((WIDTH, WIDTH), "attn_q", "attn_output")
    | weights((KEYS, WIDTH), "attn_k", "attn_v")
)
DENSE = ATTENTION | weights((WIDTH, WIDTH), "ffn_gate", "ffn_up", "ffn_down")
ROUTED = (
    ATTENTION
    | weights((EXPERTS, WIDTH, WIDTH), "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
    | weights((EXPERTS, WIDTH), "ffn_gate_inp")
)
BIASES = {"attn_q.bias": (WIDTH,), "attn_k.bias": (KEYS,), "attn_v.bias": (KEYS,)}
HEAD_NORMS = weights((HEAD,), "attn_q_norm", "attn_k_norm")
POST_NORMS = weights((WIDTH,), "post_attention_norm", "post_ffw_norm")
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": WIDTH}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 256}
SCALES = {"logit_scale": 4.0, "residual_scale": 0.3, "embedding_scale": 12.0, "attention.scale": 0.02}
WINDOW = {"attention.sliding_window": 12}
FAMILIES = {
    "llama": ({}, DENSE),
    "llama+experts": (ROUTING, ROUTED),
    "qwen2": (YARN, DENSE | BIASES),
    "qwen3": ({}, DENSE | HEAD_NORMS),
    "qwen3moe": (ROUTING, ROUTED | HEAD_NORMS),
    "gemma2": (WINDOW, DENSE | POST_NORMS),
    "gemma3": (WINDOW, DENSE | POST_NORMS | HEAD_NORMS),
    "granite": (SCALES, DENSE),
    "granitemoe": (SCALES | ROUTING, ROUTED),
}


def write_family(folder, family, kind):
    architecture = family.partition("+")[0]
    settings, layer = FAMILIES[family]
    tiny.write_tokenizer(folder)
    path = folder / "floats.gguf"
    vocabulary = checked_vocabulary(folder, tiny.SIZES, scratch=path)
    shapes = {"token_embd.weight": (tiny.VOCAB, WIDTH), "output_norm.weight": (WIDTH,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    bits = np.random.PCG64(0)  # NumPy keeps a generator's raw bits between releases, but not its distributions.
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        vocabulary.write_to(writer)
        for key, value in (SETTINGS | settings).items():
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
            add(f"{architecture}.{key}", value)
        for name, shape in shapes.items():
            uniform = bits.random_raw(shape).view(np.int64) / 2**63
            writer.add_tensor(name, (uniform / 8 + name.endswith("norm.weight")).astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path if kind == "F32" else tiny.quantize(path, folder / f"{kind}.gguf", kind)
