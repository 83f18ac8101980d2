"""A Hugging Face checkpoint's files, in a folder or on the Hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from trimtab.engines import hub
from trimtab.errors import ModelError

SAFETENSORS, PICKLED = "model.safetensors", "pytorch_model.bin"
_SETTINGS = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise ModelError(f"{path.parent} is not a checkpoint: it has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def weight_files(folder: Path, whole: str = SAFETENSORS) -> list[str]:
    """The shards that the index of `whole` names, or that one file."""
    shards = read_json(folder / f"{whole}.index.json", optional=True).get("weight_map", {})
    return sorted(set(shards.values())) or [whole]


def weights_among(names: Collection[str], folder: Path) -> list[str]:
    """The files of the weights, in the best format that `names` has in full; or none."""
    formats = (weight_files(folder, whole) for whole in (SAFETENSORS, PICKLED))
    return next((files for files in formats if all(file in names for file in files)), [])


def is_whole(folder: Path) -> bool:
    """`fetch` gets the weights last, so a snapshot that has them lacks nothing optional."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    return "config.json" in names and not names.isdisjoint(_VOCABULARIES) and bool(weights_among(names, folder))


def fetch(repo: str, names: Collection[str], check: Callable[[Path], None]) -> Path:
    """Download a checkpoint that has these files. `check` may refuse it by its settings, before the weights come."""
    if "config.json" not in names:
        raise ModelError(f"{repo} is not a checkpoint: it has no config.json")
    folder = hub.download(repo, [name for name in names if "/" not in name and name.endswith(_SETTINGS)])
    check(folder)
    if not (weights := weights_among(names, folder)):
        raise ModelError(f"{repo} has neither {SAFETENSORS} nor {PICKLED}")
    return hub.download(repo, weights)
