"""The model of the GPU's benchmarks: random weights in Q4_K_M, in Llama 3.1 8B's shape, or a tiny one without a GPU.

With TRIMTAB_DEVICE=cuda, a GPU that is missing is an error.
"""

import json
import os
import tempfile
from contextlib import closing
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np

from tests.engines import tiny
from trimtab.local.engines.llamacpp.architecture import add_sizes
from trimtab.local.engines.llamacpp.cards import cards_for
from trimtab.local.engines.llamacpp.quantizer import quantize
from trimtab.local.engines.llamacpp.vocabulary import checked_vocabulary
from trimtab.local.engines.protocol import EngineOptions

OPTIONS = EngineOptions(slots=64, context=1024, device=os.environ.get("TRIMTAB_DEVICE", "auto"))
FOLDER = Path("build", "bench")
SHAPES = {
    "8B": {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": tiny.WIDE | {"vocab_size": 2048, "num_hidden_layers": 1},
}
LOGITS_SPREAD = 4  # A standard deviation at which a few tokens hold most of the probability, as in a trained model.


def has_gpu():
    return bool(cards_for(OPTIONS))


def model_file():
    """It is written once. The 8B shape needs 21 GB of disk for that."""
    shape = "8B" if has_gpu() else "tiny"
    if shape == "tiny":
        print("\nllama.cpp finds no GPU, so this runs on a tiny model, and has no target.")
    path = FOLDER / f"random-{shape}-Q4_K_M.gguf"
    if not path.is_file():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            quantize(write_floats(Path(scratch), tiny.SIZES | SHAPES[shape]), Path(scratch, path.name), "Q4_K_M")
            Path(scratch, path.name).rename(path)
    return path


def write_floats(folder, config):
    path = folder / "floats.gguf"
    write_tokenizer(folder, config["vocab_size"])
    vocabulary = checked_vocabulary(folder, config, scratch=path)
    with closing(gguf.GGUFWriter(path, "llama")) as writer:
        vocabulary.write_to(writer)
        add_sizes(writer, config)
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(1e-5)
        for name, values in tensors(config).items():
            writer.add_tensor(f"{name}.weight", values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def write_tokenizer(folder, size):
    """Made-up words fill it, so that each token gives a server text to send."""
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = tokenizer["model"]["vocab"]
    for letters in islice(product(ascii_lowercase, repeat=4), size - len(vocab)):
        vocab[f"Ġz{''.join(letters)}"] = len(vocab)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def tensors(config):
    """Every layer has the same values, which spares memory here and changes no speed."""
    random = np.random.default_rng(0)
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    ones = np.ones(hidden, np.float32)

    def matrix(rows, columns, spread=1):
        return (random.standard_normal((rows, columns), np.float32) * (spread / columns**0.5)).astype(np.float16)

    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), ones),
        **{name: matrix(hidden, hidden) for name in ("attn_q", "attn_output")},
        **{name: matrix(keys, hidden) for name in ("attn_k", "attn_v")},
        **{name: matrix(inner, hidden) for name in ("ffn_gate", "ffn_up")},
        "ffn_down": matrix(hidden, inner),
    }
    return {
        "token_embd": matrix(vocab, hidden, spread=hidden**0.5),
        **{f"blk.{index}.{name}": layer[name] for index in range(config["num_hidden_layers"]) for name in layer},
        "output_norm": ones,
        "output": matrix(vocab, hidden, LOGITS_SPREAD),
    }
