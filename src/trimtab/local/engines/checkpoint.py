"""A Hugging Face checkpoint's files, in a folder or on the Hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from trimtab.errors import ModelError
from trimtab.local.engines import hub

Check = Callable[[Path, Collection[str]], None]  # Is given the settings' folder, and the names of all the files.
SAFETENSORS = "model.safetensors"
PICKLED = "pytorch_model.bin"
TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_SETTINGS_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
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


def generation_config(folder: Path) -> dict[str, Any]:
    """With the end tokens of config.json, if it names none."""
    ends = {"eos_token_id": read_json(folder / "config.json").get("eos_token_id")}
    return ends | read_json(folder / "generation_config.json", optional=True)


def chat_templates(folder: Path) -> dict[str, str]:
    """By name. As in transformers, those in files of their own replace all that tokenizer_config.json holds."""
    paths = {name: folder / file for name, file in TEMPLATE_FILES.items()}
    if in_files := {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path.is_file()}:
        return in_files
    given = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template") or {}
    if isinstance(given, list):
        return {entry["name"]: entry["template"] for entry in given if "name" in entry}
    return {"default": given} if isinstance(given, str) else given


def weight_files(folder: Path, unsharded: str = SAFETENSORS) -> list[str]:
    """The shards that the file's index names, or without an index that one file."""
    shards = read_json(folder / f"{unsharded}.index.json", optional=True).get("weight_map", {})
    return sorted(set(shards.values())) or [unsharded]


def weights_among(names: Collection[str], folder: Path) -> list[str]:
    """The files of the weights, in the best format that `names` has in full; or none."""
    for unsharded in (SAFETENSORS, PICKLED):
        files = weight_files(folder, unsharded)
        if all(file in names for file in files):
            return files
    return []


def settings_among(names: Collection[str]) -> list[str]:
    """All that loading may read, beside the weights."""
    at_the_top = [name for name in names if "/" not in name and name.endswith(_SETTINGS_SUFFIXES)]
    return at_the_top + [name for name in names if name == TEMPLATE_FILES["tool_use"]]


def weight_paths(folder: Path) -> tuple[Path, ...]:
    names = {path.name for path in folder.iterdir()}
    return tuple(folder / name for name in weights_among(names, folder))


def is_whole(folder: Path) -> bool:
    """`fetch` gets the weights last, so a snapshot that has them lacks nothing optional."""
    names = {path.name for path in folder.iterdir() if path.is_file()}
    has_vocabulary = any(name in names for name in _VOCABULARIES)
    return "config.json" in names and has_vocabulary and bool(weights_among(names, folder))


def folder_of(model: str, check: Check, is_whole: Callable[[Path], bool] = is_whole) -> Path:
    """The checkpoint on disk. A whole one in the cache is used without asking the Hub. `check` is for `fetch`."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if hub.names_gguf(model):
        raise ModelError(f"{model} is for the llamacpp engine. transformers takes a Hub id or a checkpoint's folder.")
    return hub.cached_snapshot(model, is_whole) or fetch(model, hub.list_files(model), check)


def fetch(repo: str, names: Collection[str], check: Check) -> Path:
    """Download a checkpoint that has these files. `check` may refuse it by its settings, before the weights come."""
    if "config.json" not in names:
        raise ModelError(f"{repo} is not a checkpoint: it has no config.json")
    folder = hub.download(repo, settings_among(names))
    check(folder, names)
    weights = weights_among(names, folder)
    if not weights:
        raise ModelError(f"{repo} has neither {SAFETENSORS} nor {PICKLED}")
    return hub.download(repo, weights)
