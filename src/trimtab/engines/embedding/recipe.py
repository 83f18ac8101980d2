"""A sentence-transformers checkpoint's own files, which say how its tokens' vectors become one."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.engines import checkpoint, hub
from trimtab.errors import ModelError

MODULES = "modules.json"
_POOLING_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}
_USUAL_POOLING_FILE = "1_Pooling/config.json"


@dataclass(frozen=True)
class Recipe:
    pooling: str  # "mean", "cls" or "lasttoken".
    context: int  # The most tokens that the model was trained to embed.
    lower_case: bool

    def prepared(self, tokenizer: Any) -> Any:
        """Make a `tokenizers.Tokenizer` give a text's tokens whole, as the model was trained to see them."""
        from tokenizers import normalizers

        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A marker's name in a text is ordinary text.
        if self.lower_case:
            own = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        return tokenizer


def read_recipe(folder: Path) -> Recipe:
    places = _modules(folder)
    if unknown := sorted(places.keys() - {"Transformer", "Pooling", "Normalize"}):
        raise ModelError(f"{folder} has a {unknown[0]} module, which Trimtab does not run")
    if "Pooling" not in places:
        raise ModelError(f"{folder / MODULES} names no Pooling module")
    settings = checkpoint.read_json(folder / "sentence_bert_config.json", optional=True)
    return Recipe(
        _pooling(folder / places["Pooling"] / "config.json"),
        settings.get("max_seq_length") or _longest_text(folder),
        bool(settings.get("do_lower_case")),
    )


def has_recipe(model: str) -> bool:
    """Whether a folder or a Hub id is a sentence-transformers checkpoint. The Hub is asked only about a new one."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return (folder / MODULES).is_file()
    if hub.names_gguf(model):
        return False
    cached = hub.cached_snapshot(model)
    return MODULES in hub.list_files(model) if cached is None else (cached / MODULES).is_file()


def checkpoint_folder(model: str) -> Path:
    """The checkpoint on disk. A whole one in the cache is used without asking the Hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if hub.names_gguf(model):
        raise ModelError(f"{model} is for the llamacpp engine. transformers takes a Hub id or a checkpoint's folder.")
    cached = hub.cached_snapshot(model)
    if cached and checkpoint.is_whole(cached) and (cached / _USUAL_POOLING_FILE).is_file():
        return cached
    names = hub.list_files(model)

    def check(folder: Path) -> None:
        if pooling_files := [name for name in names if name.endswith("Pooling/config.json")]:
            hub.download(model, pooling_files)
        read_recipe(folder)

    return checkpoint.fetch(model, names, check)


def _modules(folder: Path) -> dict[str, str]:
    """Each module's class, and the folder of its files."""
    path = folder / MODULES
    if not path.is_file():
        raise ModelError(f"{folder} is not an embedding model: it has no {MODULES}, which says how to pool its tokens")
    try:
        return {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ModelError(f"cannot read {path}: {error!r}") from None


def _pooling(path: Path) -> str:
    """Older files have a flag for each mode, and newer ones name it."""
    config = checkpoint.read_json(path)
    flagged = [_POOLING_FLAGS.get(key, key) for key, on in config.items() if key.startswith("pooling_mode_") and on]
    named = config.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named or flagged
    if len(modes) != 1 or modes[0] not in _POOLING_FLAGS.values():
        raise ModelError(f"{path} asks for the pooling {modes}; Trimtab has {', '.join(_POOLING_FLAGS.values())}")
    return str(modes[0])


def _longest_text(folder: Path) -> int:
    positions = checkpoint.read_json(folder / "config.json").get("max_position_embeddings")
    tokens = checkpoint.read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return int(min(filter(None, (positions, tokens)), default=512))
