"""From what a user calls an embedding model or a reranker to a sentence-transformers checkpoint on disk."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from trimtab.local.engines import checkpoint, hub
from trimtab.local.engines.embedding.recipe import MODULES, SETTINGS, is_cross_encoder, module_files, read_recipe


def has_recipe(model: str) -> bool:
    """Whether a folder or a Hub id is a checkpoint that embeds or ranks. The Hub is asked only about a new one."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return (folder / MODULES).is_file() or (bool(checkpoint.weight_paths(folder)) and is_cross_encoder(folder))
    if hub.names_gguf(model):
        return False
    cached = hub.cached_snapshot(model)
    names = (hub.files_at_commit(cached) or hub.files_in(cached)) if cached else hub.list_files(model)
    if MODULES in names:
        return True
    if "config.json" not in names or any(name.endswith(".gguf") for name in names):
        return False
    has_config = cached and (cached / "config.json").is_file()
    return is_cross_encoder(cached if cached and has_config else hub.download(model, ["config.json"]))


def checkpoint_folder(model: str) -> Path:
    def check(folder: Path, names: Collection[str]) -> None:
        hub.download(model, [name for name in module_files(folder) if name in names])
        read_recipe(folder)

    return checkpoint.folder_of(model, check, _is_whole)


def _is_whole(snapshot: Path) -> bool:
    """Another program may have fetched only the network, and a missing setting would pass for one that is unset."""
    if not (checkpoint.is_whole(snapshot) and ((snapshot / MODULES).is_file() or is_cross_encoder(snapshot))):
        return False
    wanted = module_files(snapshot)
    listed = hub.files_at_commit(snapshot) or wanted[:1]  # Every checkpoint has its pooling's settings.
    return all((snapshot / name).is_file() for name in (*SETTINGS, *wanted) if name in listed)
