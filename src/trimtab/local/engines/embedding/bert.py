"""Writing a BERT checkpoint that embeds or ranks as GGUF, without PyTorch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trimtab.errors import ModelError, UnsupportedModelError
from trimtab.local.engines.checkpoint import SAFETENSORS, read_json
from trimtab.local.engines.embedding.pairs import SEGMENT_OFFSET_KEY
from trimtab.local.engines.embedding.recipe import Recipe, read_recipe
from trimtab.local.engines.llamacpp.architecture import add_sizes
from trimtab.local.engines.llamacpp.file_types import file_type_name

_POOLING: dict[str | None, gguf.PoolingType] = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
_PLAIN = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_UNUSED = ("pooler.", "cls.", "embeddings.position_ids")
_RANKING_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_ALWAYS_FLOAT32 = ("position_embd.weight", "token_types.weight")  # llama.cpp adds these without converting them.
_MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_NORMALIZER = {  # Each setting's name on the normalizer, and its default.
    "do_lower_case": ("lowercase", True),
    "strip_accents": ("strip_accents", None),
    "tokenize_chinese_chars": ("handle_chinese_chars", True),
}


def _unsupported(reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"only plain BERT embedding models and rerankers can be imported for llama.cpp, and {reason}. "
        "Use a GGUF build of the model, or --engine transformers."
    )


def check_importable(folder: Path) -> None:
    config = read_json(folder / "config.json")
    for key, expected in _PLAIN.items():
        if config.get(key, expected) != expected:
            raise _unsupported(f"this one's {key} is {config[key]}")
    for name in (SAFETENSORS, "tokenizer.json"):
        if not (folder / name).is_file():
            raise _unsupported(f"this one has no {name}")
    if (folder / "adapter_config.json").is_file():
        raise _unsupported("this one has an adapter")


def check_tokenizer(folder: Path, tokenizer: Any) -> None:
    """transformers builds BERT's normalizer from tokenizer_config.json, whatever tokenizer.json says."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if str(settings.get("tokenizer_class") or "Bert").startswith("Bert"):
        for key, (attribute, default) in _NORMALIZER.items():
            if getattr(tokenizer.normalizer, attribute, "absent") != settings.get(key, default):
                raise _unsupported(f"this one's tokenizer.json and tokenizer_config.json disagree on {key}")


def pooling_type(recipe: Recipe) -> gguf.PoolingType:
    """NONE where llama.cpp cannot pool as the recipe says, and so must give every token's vector."""
    if recipe.ranks:
        return gguf.PoolingType.RANK
    return _POOLING.get(recipe.pooling.sole_mode if recipe.pooling else None, gguf.PoolingType.NONE)


def segment_offset(folder: Path) -> int:
    """What a token's id gains in a cross-encoder's second segment."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if not str(settings.get("tokenizer_class") or "Bert").startswith("Bert") or "model_input_names" in settings:
        raise _unsupported("this one's tokenizer may not give BERT's segments")
    return int(read_json(folder / "config.json").get("vocab_size") or 0)


def write_gguf(folder: Path, target: Path, kind: str, title: str) -> None:
    config = read_json(folder / "config.json")
    recipe = read_recipe(folder)
    with closing(gguf.GGUFWriter(target, "bert")) as writer:
        writer.add_name(title)
        writer.add_file_type(gguf.LlamaFileType[file_type_name(kind)])
        try:
            if recipe.ranks:
                writer.add_uint32(SEGMENT_OFFSET_KEY, config["vocab_size"])
                config["vocab_size"] *= 2
            _describe(writer, config, recipe)
        except KeyError as error:
            raise ModelError(f"{folder / 'config.json'} lacks {error}") from None
        tensors = _tensors(folder / SAFETENSORS, config["num_hidden_layers"], _RANKING_HEAD if recipe.ranks else {})
        if recipe.ranks:
            tensors["token_embd.weight"] = _in_both_segments(tensors)
        _add_vocabulary(writer, read_json(folder / "tokenizer.json")["model"], config["vocab_size"])
        for name, values in tensors.items():
            stays_float32 = values.ndim == 1 or name in _ALWAYS_FLOAT32 or name.startswith("cls.")
            stored_as = gguf.GGMLQuantizationType["F32" if stays_float32 else kind]
            writer.add_tensor(name, gguf.quantize(values, stored_as), raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _in_both_segments(tensors: Mapping[str, NDArray[np.float32]]) -> NDArray[np.float32]:
    """llama.cpp adds the first segment's vector to every token. So a second vocabulary has the difference built in."""
    if missing := {"token_embd.weight", "token_types.weight", "cls.weight", "cls.output.weight"} - tensors.keys():
        raise _unsupported(f"this one has no {min(missing)}")
    tokens, segments = tensors["token_embd.weight"], tensors["token_types.weight"]
    return np.concatenate([tokens, tokens + (segments[:2][-1] - segments[0])])


def _describe(writer: gguf.GGUFWriter, config: Mapping[str, Any], recipe: Recipe) -> None:
    add_sizes(writer, config)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_causal_attention(False)
    writer.add_pooling_type(pooling_type(recipe))


def _add_vocabulary(writer: gguf.GGUFWriter, model: Mapping[str, Any], size: int) -> None:
    """Trimtab tokenizes an import with its own tokenizer.json. A WordPiece vocabulary lets the file stand alone too."""
    if model.get("type", "WordPiece") != "WordPiece" or not all(marker in model["vocab"] for marker in _MARKERS):
        writer.add_tokenizer_model("none")
        return
    ids: dict[str, int] = model["vocab"]
    by_id = {token: text for text, token in ids.items()}
    texts = [by_id.get(token, f"[PAD{token}]") for token in range(size)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(list(map(_piece, texts)))
    writer.add_token_types([gguf.TokenType.CONTROL if text in _MARKERS else gguf.TokenType.NORMAL for text in texts])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_mask_token_id(ids["[MASK]"])


def _piece(text: str) -> str:
    """WordPiece marks the pieces that go on with a word, and llama.cpp those that begin one."""
    if text in _MARKERS:
        return text
    return text[2:] if text.startswith("##") else f"▁{text}"


def _tensors(path: Path, layers: int, head: Mapping[str, str]) -> dict[str, NDArray[np.float32]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    tensors = {}
    try:
        with safe_open(path, "numpy") as file:
            for key in file.offset_keys():
                own_name = key.removeprefix("bert.")
                layer, _, role = own_name.rpartition(".")
                if layer not in head and own_name.startswith(_UNUSED):
                    continue
                name = f"{head[layer]}.{role}" if layer in head else names.get_name(own_name, (".weight", ".bias"))
                dtype = file.get_slice(key).get_dtype()
                if name is None or dtype not in ("F32", "F16"):
                    raise _unsupported(f"this one has a {dtype} tensor {key}")
                tensors[name] = file.get_tensor(key).astype(np.float32, copy=False)
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None
    return tensors
