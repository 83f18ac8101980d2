"""A sentence-transformers checkpoint's own files, which say how a text becomes a vector, or a pair a score."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import SAFETENSORS, read_json
from trimtab.local.engines.embedding.modules import (
    LAYER_READERS,
    Layer,
    Pooling,
    check_settings,
    normalize,
    read_pooling,
)

MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_NETWORK_SETTINGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
SETTINGS = (MODULES, _MODEL_SETTINGS, _TOKENIZER_SETTINGS, *_NETWORK_SETTINGS)
_TOKENIZER_ARGUMENTS = ("tokenizer_args", "processor_kwargs")  # The older name, and the newer.
_NETWORK_KEYS = {"max_seq_length", "do_lower_case", "unpad_inputs", *_TOKENIZER_ARGUMENTS}
_TOKENIZER_KEYS = {"model_max_length", "truncation_side", "padding_side", "trust_remote_code"}
_USUAL_NETWORK = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "backend": "torch",
}
_USUAL_CROSS_ENCODER = _USUAL_NETWORK | {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_PACKAGE = "sentence_transformers."
_USUAL_CONTEXT = 512


@dataclass(frozen=True)
class Recipe:
    """The defaults are for a GGUF file, which llama.cpp pools by itself."""

    ranks: bool = False
    pooling: Pooling | None = None
    layers: tuple[Layer, ...] = ()
    normalizes: bool = True  # After the layers. A score is normalized by a sigmoid.
    truncate_dim: int | None = None  # After that.
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    context: int | None = None  # The most tokens that the model was trained to embed.
    cut_side: str | None = None
    lower_case: bool = False
    splits_markers: bool = False  # Whether a marker's name in a text is ordinary text.
    files: tuple[Path, ...] = ()  # Those that all this was read from.

    def prepare(self, tokenizer: Any) -> Recipe:
        """Make a `tokenizers.Tokenizer` give a text's tokens whole. Returns the recipe with its side to cut on."""
        from tokenizers import normalizers

        cut_side = self.cut_side or (tokenizer.truncation or {}).get("direction")
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = self.splits_markers
        if self.lower_case:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return replace(self, cut_side=cut_side)


class _Module(NamedTuple):
    kind: str
    folder: Path


def is_cross_encoder(folder: Path) -> bool:
    classes = read_json(folder / "config.json", optional=True).get("architectures") or []
    if not any(name.endswith("ForSequenceClassification") for name in classes):
        return False
    return not (folder / MODULES).is_file() or all(module.kind != "Pooling" for module in _listed_modules(folder))


def read_recipe(folder: Path) -> Recipe:
    """Refuses whatever it cannot follow."""
    recipe = _ranking_recipe(folder) if is_cross_encoder(folder) else _embedding_recipe(folder)
    network, tokenizer = _network_settings(folder, _USUAL_CROSS_ENCODER if recipe.ranks else _USUAL_NETWORK)
    return replace(
        recipe,
        context=_context(folder, tokenizer.get("model_max_length")),
        cut_side=tokenizer.get("truncation_side"),
        lower_case=bool(network.get("do_lower_case")),
        splits_markers=recipe.ranks or bool(tokenizer.get("split_special_tokens")),
        files=tuple(filter(Path.is_file, (folder / name for name in (*SETTINGS, *module_files(folder))))),
    )


def module_files(folder: Path) -> list[str]:
    """The names of the files that the modules after the network may have. A cross-encoder's are the network's own."""
    if is_cross_encoder(folder):
        return ["config.json"]
    places = [module.folder.relative_to(folder) for module in _modules(folder)[1:]]
    return [(place / name).as_posix() for place in places for name in ("config.json", SAFETENSORS)]


def _embedding_recipe(folder: Path) -> Recipe:
    _, pooling, *later = _modules(folder)
    layers = [LAYER_READERS[module.kind](module.folder) for module in later]
    normalizes = layers[-1:] == [normalize]
    model = _model_settings(folder / _MODEL_SETTINGS)
    return Recipe(
        pooling=read_pooling(pooling.folder),
        layers=tuple(layers[:-1] if normalizes else layers),
        normalizes=normalizes,
        truncate_dim=model.get("truncate_dim"),
        prompts=model["prompts"],
        default_prompt_name=model.get("default_prompt_name"),
    )


def _ranking_recipe(folder: Path) -> Recipe:
    config = read_json(folder / "config.json")
    if (labels := config.get("num_labels") or len(config.get("id2label") or range(2))) != 1:
        raise ModelError(f"{folder} is a classifier with {labels} labels, and a reranker gives one score")
    if (folder / MODULES).is_file() and len(kinds := [module.kind for module in _listed_modules(folder)]) != 1:
        raise ModelError(f"{folder / MODULES} has the modules {', '.join(kinds)}; a reranker must be one Transformer")
    model = read_json(folder / _MODEL_SETTINGS, optional=True)
    if model.get("default_prompt_name"):
        raise ModelError(f"{folder / _MODEL_SETTINGS} gives the reranker a prompt, which Trimtab cannot follow")
    activation = (  # Each version of sentence-transformers has kept it in another place.
        model.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    if not re.fullmatch(r"torch\.[\w.]+\.(Sigmoid|Identity)", str(activation)):
        raise ModelError(f"{folder} asks for the activation {activation}; a reranker's is torch's Sigmoid or Identity")
    return Recipe(ranks=True, normalizes=activation.endswith("Sigmoid"))


def _listed_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    if not path.is_file():
        raise ModelError(f"{folder} is not an embedding model: it has no {MODULES}, which says how to pool its tokens")
    try:
        entries = [(entry["type"], Path(entry["path"])) for entry in json.loads(path.read_bytes())]
        # A class of the checkpoint's own may be named like one of the package's, and do something else.
        kinds = [name.rpartition(".")[2] if name.startswith(_PACKAGE) else name for name, _ in entries]
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"cannot read {path}: {error!r}") from None
    if any(place.is_absolute() or ".." in place.parts for _, place in entries):
        raise ModelError(f"{path} names a folder outside the checkpoint")
    modules = [_Module(kind, folder / place) for kind, (_, place) in zip(kinds, entries, strict=True)]
    return [module for module in modules if module.kind != "Dropout"]  # It acts only in training.


def _modules(folder: Path) -> list[_Module]:
    """The network, its pooling, and the layers after that."""
    path = folder / MODULES
    modules = _listed_modules(folder)
    starts_as_usual = [module.kind for module in modules[:2]] == ["Transformer", "Pooling"]
    if not starts_as_usual or any(module.kind not in LAYER_READERS for module in modules[2:]):
        raise ModelError(
            f"{path} has the modules {', '.join(module.kind for module in modules)}; "
            f"Trimtab runs a Transformer, a Pooling, and then any of {', '.join(LAYER_READERS)}"
        )
    if modules[0].folder != folder:
        raise ModelError(f"{path} keeps the network in a subfolder; save the model again with sentence-transformers")
    return modules


def _model_settings(path: Path) -> dict[str, Any]:
    settings = read_json(path, optional=True)
    if (kind := settings.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise ModelError(f"{path} describes a {kind}, which does not give one vector for a text")
    given = settings.get("prompts") or {}
    if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
        raise ModelError(f"{path} must give prompts as names with their texts")
    prompts = {name: text or "" for name, text in given.items()}
    if (name := settings.get("default_prompt_name")) not in (None, "query", "document", *prompts):
        raise ModelError(f"{path} has the default_prompt_name {name!r}, and no such prompt")
    _check_count(path, "truncate_dim", settings.get("truncate_dim"))
    return settings | {"prompts": prompts}


def _network_settings(folder: Path, usual: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The Transformer module's settings, and the tokenizer's with what those override."""
    path = next(filter(Path.is_file, (folder / name for name in _NETWORK_SETTINGS)), folder / _NETWORK_SETTINGS[0])
    network = read_json(path, optional=True)
    check_settings(path, network, _NETWORK_KEYS, usual)
    tokenizer = read_json(folder / _TOKENIZER_SETTINGS, optional=True)
    _check_count(path, "max_seq_length", network.get("max_seq_length"))
    if network.get("max_seq_length"):
        tokenizer["model_max_length"] = network["max_seq_length"]
    for arguments in filter(None, map(network.get, _TOKENIZER_ARGUMENTS)):
        check_settings(path, arguments, _TOKENIZER_KEYS, {})
        tokenizer |= arguments
    return network, tokenizer


def _check_count(path: Path, key: str, value: object) -> None:
    if value is not None and (type(value) is not int or value < 1):
        raise ModelError(f"{path} must give {key} as a positive integer, not {value!r}")


def _context(folder: Path, longest_text: float | None) -> int:
    positions = read_json(folder / "config.json").get("max_position_embeddings")
    return int(min((limit for limit in (positions, longest_text) if limit and limit > 0), default=_USUAL_CONTEXT))
