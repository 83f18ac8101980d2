"""Copies of MiniLM, each altered in settings that change its vectors."""

import json
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from trimtab.local.engines.embedding.sources import checkpoint_folder

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODEL, NETWORK, POOLING = "config_sentence_transformers.json", "sentence_bert_config.json", "1_Pooling/config.json"
TOKENIZER = "tokenizer_config.json"
PROMPTS = {"query": "Find this: ", "document": "A note: ", "topic": "[CLS] Its topic [SEP]"}
CASED = {"tokenizer_class": "BertTokenizer", "do_lower_case": False}


def modules(*later):
    kinds = enumerate(("Transformer", "Pooling", *later))
    return [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in kinds
    ]


def weights(*shape):
    """The same numbers on any version of NumPy."""
    return (np.sin(np.arange(np.prod(shape)) ** 2 % 1009) / 4).astype(np.float32).reshape(shape)


def dense(place, inputs, outputs, activation, **settings):
    tensors = {"linear.weight": weights(outputs, inputs)}
    if settings.get("bias", True):
        tensors["linear.bias"] = weights(outputs)
    if settings.get("use_residual") and inputs != outputs:
        tensors["residual.weight"] = weights(inputs, outputs).T.copy()
    config = {"in_features": inputs, "out_features": outputs, "activation_function": f"torch.nn.{activation}"}
    return {f"{place}_Dense/config.json": config | settings, f"{place}_Dense/model.safetensors": tensors}


def pooling(**settings):
    return {POOLING: {"word_embedding_dimension": 384, **settings}}


@dataclass
class Variant:
    files: dict
    options: dict = field(default_factory=dict)  # For `embed`, and under the same names for `encode`.
    engines: tuple = ("llamacpp", "transformers")


EVERY_MODE = ["lasttoken", "weightedmean", "max", "cls", "mean_sqrt_len_tokens", "mean"]
NO_NORMALIZE = {"modules.json": modules()}
WITH_PROMPTS = {MODEL: {"prompts": PROMPTS, "default_prompt_name": "query"}}
VARIANTS = {
    "default_prompt": Variant(WITH_PROMPTS),
    "named_prompt": Variant(WITH_PROMPTS, {"prompt_name": "topic"}),
    "prompt_not_pooled": Variant(WITH_PROMPTS | pooling(pooling_mode=EVERY_MODE, include_prompt=False)),
    "truncate_dim": Variant({MODEL: {"truncate_dim": 64}}),
    "no_normalize": Variant(NO_NORMALIZE),
    "cls": Variant(pooling(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)),
    "lasttoken": Variant(pooling(pooling_mode="lasttoken")),
    "flags_in_another_order": Variant(
        NO_NORMALIZE
        | pooling(pooling_mode_weightedmean_tokens=True, pooling_mode_max_tokens=True, pooling_mode_cls_token=True)
    ),
    "layers": Variant(
        {"modules.json": modules("Dense", "Dropout", "Normalize", "Dense", "LayerNorm", "Dense", "Dense", "Dense")}
        | dense(2, 384, 96, "Tanh")
        | {"3_Dropout/config.json": {"dropout": 0.5}}
        | dense(5, 96, 96, "GELU", use_residual=True, bias=False)
        | {"6_LayerNorm/config.json": {"dimension": 96}}
        | {"6_LayerNorm/model.safetensors": {"norm.weight": weights(96), "norm.bias": weights(97)[1:]}}
        | dense(7, 96, 80, "ReLU", use_residual=True)
        | dense(8, 80, 72, "SiLU")
        | dense(9, 72, 64, "Sigmoid")
    ),
    "short_and_cut_on_the_left": Variant(
        {NETWORK: {"max_seq_length": 9, "tokenizer_args": {"truncation_side": "left"}}}
    ),
    "newer_layout": Variant(
        {
            NETWORK: {
                "transformer_task": "feature-extraction",
                "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
                "module_output_name": "token_embeddings",
            },
            TOKENIZER: {"tokenizer_class": "BertTokenizer", "model_max_length": 12, "split_special_tokens": True},
            POOLING: {"embedding_dimension": 384, "pooling_mode": "mean", "include_prompt": True},
            MODEL: {"model_type": "SentenceTransformer", "prompts": {"query": "", "document": None}},
        }
    ),
    "cased": Variant({TOKENIZER: CASED}, engines=("auto",)),
    "cased_and_lowered": Variant({TOKENIZER: CASED, NETWORK: {"do_lower_case": True}}, engines=("auto",)),
}


def write_variant(folder, files):
    """MiniLM with these files in place of its own."""
    source = checkpoint_folder(MINILM)
    own = {path.relative_to(source).as_posix(): path.resolve() for path in source.rglob("*") if path.is_file()}
    for name, content in (own | files).items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name not in files:
            path.symlink_to(content)
        elif name.endswith(".safetensors"):
            save_file(content, path)
        else:
            path.write_text(json.dumps(content))
    return folder
