"""Models of a few thousand random weights, which load in no time and can have any architecture."""

import json
import re
from contextlib import closing
from functools import cache

import gguf
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from trimtab.local.engines.llamacpp import quantizer
from trimtab.local.engines.llamacpp.vocabulary import checked_vocabulary

WIDE = {"hidden_size": 256, "intermediate_size": 512}  # K-quants need rows of 256.
VOCAB, END = 320, "<|endoftext|>"
QUANTISATIONS = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "IQ3_S"),
)
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
_GGUF_KINDS = {
    "gemma2": (
        {"feed_forward_length": 64, "attention.head_count": 4, "attention.sliding_window": 6},
        {
            **{f"{name}_norm.weight": (64,) for name in ("attn", "post_attention", "ffn", "post_ffw")},
            **{f"attn_{name}.weight": (64, 64) for name in ("q", "k", "v", "output")},
            **{f"ffn_{name}.weight": (64, 64) for name in ("gate", "up", "down")},
        },
    ),
    "llama": (
        {
            "embedding_length": 256,  # K-quants need rows of 256.
            "feed_forward_length": 256,
            "attention.head_count": 4,
            "expert_count": 4,
            "expert_used_count": 2,
        },
        {
            **{f"{name}_norm.weight": (256,) for name in ("attn", "ffn")},
            **{f"attn_{name}.weight": (256, 256) for name in ("q", "k", "v", "output")},
            **{f"ffn_{name}_exps.weight": (4, 256, 256) for name in ("gate", "up", "down")},
            "ffn_gate_inp.weight": (4, 256),
        },
    ),
    "lfm2": (
        {
            "feed_forward_length": 64,
            "attention.head_count": 4,
            "attention.head_count_kv": [0, 4],
            "shortconv.l_cache": 3,
        },
        {
            **{f"{name}_norm.weight": (64,) for name in ("attn", "ffn")},
            **{f"ffn_{name}.weight": (64, 64) for name in ("gate", "up", "down")},
            "shortconv.conv.weight": (64, 3),
            "shortconv.in_proj.weight": (192, 64),
            "shortconv.out_proj.weight": (64, 64),
            **{f"attn_{name}.weight": (64, 64) for name in ("q", "k", "v", "output")},
            **{f"attn_{name}_norm.weight": (16,) for name in "qk"},
        },
    ),
    "qwen2vl": (
        {"feed_forward_length": 64, "attention.head_count": 2, "rope.dimension_sections": [4, 6, 6, 0]},
        {
            **{f"{name}_norm.weight": (64,) for name in ("attn", "ffn")},
            **{f"attn_{name}.weight": (64, 64) for name in ("q", "k", "v", "output")},
            **{f"attn_{name}.bias": (64,) for name in "qkv"},
            **{f"ffn_{name}.weight": (64, 64) for name in ("gate", "up", "down")},
        },
    ),
    "mamba": (
        {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16, "ssm.time_step_rank": 4},
        {
            **dict.fromkeys(("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d"), (128,)),
            **dict.fromkeys(("ssm_conv1d.weight", "ssm_dt.weight"), (128, 4)),
            "attn_norm.weight": (64,),
            "ssm_in.weight": (256, 64),
            "ssm_x.weight": (36, 128),
            "ssm_a": (128, 16),
            "ssm_out.weight": (64, 128),
        },
    ),
}


@cache
def _vocabulary():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = "the rain in the north falls on the other hills, and then the rain falls on the plain"
    tokenizer.train_from_iterator([text] * 2, vocab_size=VOCAB - 20, special_tokens=[END], show_progress=False)
    return tokenizer.to_str()


def write_tokenizer(folder):
    """It has fewer tokens than the models have rows, as is common."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(_vocabulary(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def llama_tensors(config):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (hidden, hidden)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (inner, hidden)),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], hidden)) | {
        "model.norm": (hidden,)
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_llama(folder, **settings):
    """A checkpoint that both engines take, written without PyTorch."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **SIZES, **settings}
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(llama_tensors(config), folder / "model.safetensors", {"format": "pt"})
    return folder


def write_network(folder, kind, **settings):
    """A checkpoint of any architecture that transformers has. Returns the network too."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **{"initializer_range": 0.1, "pad_token_id": None} | settings)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    write_tokenizer(folder)
    network.save_pretrained(folder)
    return network


def tokens(count, seed=0, vocab_size=VOCAB):
    return np.random.default_rng(seed).integers(1, vocab_size, count).tolist()


def write_gguf(folder, architecture, metadata=None):
    """A kind that the import does not make: "gemma2" has a sliding window, "llama" experts, and "mamba" a state.

    "lfm2" is a hybrid, with a layer that has a state and one that attends. "qwen2vl" has M-RoPE.
    """
    write_tokenizer(folder)
    path, random = folder / f"{architecture}.gguf", np.random.default_rng(0)
    vocabulary = checked_vocabulary(folder, SIZES, scratch=path)
    settings, layer = _GGUF_KINDS[architecture]
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        vocabulary.write_to(writer)
        for key, value in {"context_length": 1024, "embedding_length": 64, "block_count": 2, **settings}.items():
            add = writer.add_array if isinstance(value, list) else writer.add_uint32
            add(f"{architecture}.{key}", value)
        for key, value in (metadata or {}).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.add_layer_norm_rms_eps(1e-6)
        width = settings.get("embedding_length", 64)
        shapes = {"token_embd.weight": (VOCAB, width), "output_norm.weight": (width,)}
        shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
        if architecture == "lfm2":
            shapes["token_embd_norm.weight"] = shapes.pop("output_norm.weight")
            unused = re.compile(r"blk\.0\.attn_(?!norm)|blk\.1\.shortconv")
            shapes = {name: shape for name, shape in shapes.items() if not unused.match(name)}
        for name, shape in shapes.items():
            values = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape).astype(np.float32)
            writer.add_tensor(name, -abs(values) if name.endswith("ssm_a") else values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def quantize(source, target, kind):
    quantizer.quantize(source, target, kind)
    return target
