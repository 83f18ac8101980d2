"""From what a user calls a model to GGUF files on disk."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from trimtab.engines import hub
from trimtab.engines.llamacpp.checkpoint import CHECKPOINT_EXTRAS, check_config, read_json, weight_files
from trimtab.errors import ModelError, UnsupportedModelError

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_PREFERRED = ("Q4_K_M", "Q8_0")  # Where a repository has several and the user names none.


def gguf_for(model: str, dtype: str = "auto") -> list[Path]:
    """The parts of a GGUF file, in order: found, downloaded, or imported from a checkpoint."""
    path = Path(model).expanduser()
    if path.is_file():
        return _existing(path.parent, parts_of(path.name))
    name, _, quant = (model, "", "") if path.is_dir() or ":" not in model else model.rpartition(":")
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _from_hub(name, quant)
    names = _listing(folder)
    if chosen := choose_gguf(names, quant, name):
        return _existing(folder, chosen)
    from trimtab.engines.llamacpp.importer import import_checkpoint

    return [import_checkpoint(folder, dtype, title=Path(name).resolve().name)]


def parts_of(name: str) -> list[str]:
    split = _SPLIT.search(name)
    if split is None:
        return [name]
    return [f"{name[: split.start()]}-{part:05d}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)]


def choose_gguf(names: Sequence[str], quant: str, source: str) -> list[str]:
    """The parts of the one model among some files that `quant` names, or none if there is no GGUF to choose from."""
    models = sorted({parts_of(name)[0] for name in names if name.endswith(".gguf") and "mmproj" not in name.lower()})
    if not models and not quant:
        return []
    for wanted in (quant,) if quant else _PREFERRED:
        tag = re.compile(rf"(^|[-._/]){re.escape(wanted)}(\.gguf$|-\d{{5}}-of-|/)", re.IGNORECASE)
        matches = [name for name in models if name == wanted or tag.search(name)]
        if len(matches) == 1:
            return parts_of(matches[0])
    if len(models) == 1 and not quant:
        return parts_of(models[0])
    problem = f"no single GGUF file for {quant!r}" if quant else "several GGUF files"
    advice = f"Put a quantisation or a file after a colon: {', '.join(models)}" if models else "It has none at all"
    raise ModelError(f"{source} has {problem}. {advice}.")


def _listing(folder: Path) -> list[str]:
    return [Path(root, name).relative_to(folder).as_posix() for root, _, names in os.walk(folder) for name in names]


def _existing(folder: Path, names: Sequence[str]) -> list[Path]:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ModelError(f"a part of the model is missing: {missing[0]}")
    with (folder / names[0]).open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ModelError(f"{names[0]} is not a GGUF file. For a safetensors checkpoint, give its folder.")
    return [folder / name for name in names]


def _from_hub(repo: str, quant: str) -> Path:
    """A snapshot with all that the model needs. A whole one in the cache is used without asking the Hub."""
    cached = hub.cached_snapshot(repo)
    if cached is not None and _is_whole(cached, quant):
        return cached
    names = hub.list_files(repo)
    if chosen := choose_gguf(names, quant, repo):
        return hub.download(repo, chosen)
    if "config.json" not in names:
        raise ModelError(f"{repo} has neither a GGUF file nor a config.json")
    folder = hub.download(repo, [name for name in names if name in CHECKPOINT_EXTRAS])
    check_config(read_json(folder / "config.json"))  # Before gigabytes are fetched.
    if not set(weight_files(folder)) <= set(names):
        raise UnsupportedModelError(f"{repo} has no safetensors weights. Use the transformers engine.")
    return hub.download(repo, weight_files(folder))


def _is_whole(folder: Path, quant: str) -> bool:
    if not quant and (folder / "config.json").is_file():
        check_config(read_json(folder / "config.json"))
    try:
        needed = choose_gguf(_listing(folder), quant, "") or [
            *weight_files(folder),
            *("config.json", "tokenizer.json", "tokenizer_config.json"),
        ]
    except ModelError:
        return False
    return all((folder / name).is_file() for name in needed)
