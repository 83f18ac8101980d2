"""What kind of model a name is, from its settings alone. No weights are fetched, imported or loaded."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from trimtab.core.models import ModelKind
from trimtab.errors import ModelError
from trimtab.local.engines import checkpoint, hub, on_chosen_engine
from trimtab.local.engines.embedding.recipe import is_cross_encoder
from trimtab.local.engines.embedding.sources import has_recipe
from trimtab.local.engines.hub_names import split_tag
from trimtab.local.engines.llamacpp.sources import choose_gguf, gguf_for
from trimtab.local.engines.protocol import EngineOptions


def kind_of(model: str, options: EngineOptions) -> ModelKind:
    """Raises for a name that can never load. A GGUF file that is still to be fetched passes for a language model."""
    if Path(model).expanduser().is_file():
        return _kind_of_gguf(gguf_for(model, options.dtype))
    name, quant = split_tag(model)
    folder, names = _files_of(name)
    if has_recipe(model):
        return "reranker" if is_cross_encoder(_settings(name, folder, names)) else "embedding"
    if options.dtype == "auto" and (chosen := choose_gguf(names, quant, name)):
        is_here = folder and all((folder / each).is_file() for each in chosen)
        return _kind_of_gguf([folder / each for each in chosen]) if folder and is_here else "language"
    _check_language_checkpoint(_settings(name, folder, names), names, quant, options)
    return "language"


def _files_of(name: str) -> tuple[Path | None, list[str]]:
    """Its folder, if it has one yet, and the names of all its files. The Hub is asked only about a new model."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder, hub.files_in(folder)
    if cached := hub.cached_snapshot(name):
        if listed := hub.files_at_commit(cached):
            return cached, listed
        try:
            return cached, hub.list_files(name)
        except ModelError:  # Offline, with a cache that another program has filled.
            return cached, hub.files_in(cached)
    return None, hub.list_files(name)


def _settings(name: str, folder: Path | None, names: Sequence[str]) -> Path:
    """A folder that has the checkpoint's settings."""
    if "config.json" not in names:
        raise ModelError(f"{name} is not a checkpoint: it has no config.json")
    if folder and (folder / "config.json").is_file():
        return folder
    return hub.download(name, checkpoint.settings_among(names))


def _kind_of_gguf(files: Sequence[Path]) -> ModelKind:
    from trimtab.local.engines.llamacpp.weights import Weights

    with closing(Weights(files, described_only=True)) as weights:
        if weights.pools:
            return "reranker" if weights.ranks else "embedding"
        weights.check_causal()
        return "language"


def _check_language_checkpoint(folder: Path, names: Sequence[str], quant: str, options: EngineOptions) -> None:
    def on_llamacpp() -> None:
        from trimtab.local.engines.llamacpp.importer import check_importable, kind_named

        kind_named(quant, options.dtype)
        check_importable(folder, names)

    def on_transformers() -> None:
        from trimtab.local.engines.transformers.loading import folder_for

        folder_for(str(folder), options)

    on_chosen_engine(str(folder), options.engine, on_llamacpp, on_transformers)
