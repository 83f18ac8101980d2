"""Engines run the model's forward pass, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trimtab.errors import MissingExtraError, ModelError, UnsupportedModelError, brief
from trimtab.local.engines.protocol import Engine, EngineOptions

T = TypeVar("T")
_log = logging.getLogger(__name__)


def open_engine(model: str, options: EngineOptions, meanwhile: Callable[[], object] = lambda: None) -> Engine:
    """An engine that has to wait for native code calls `meanwhile`, on this thread."""

    def on_llamacpp() -> Engine:
        from trimtab.local.engines.llamacpp.engine import open_llamacpp

        return open_llamacpp(model, options, meanwhile)

    def on_transformers() -> Engine:
        from trimtab.local.engines.transformers.engine import open_transformers

        return open_transformers(model, options)

    return on_chosen_engine(model, options.engine, on_llamacpp, on_transformers)


def on_chosen_engine(model: str, choice: str, on_llamacpp: Callable[[], T], on_transformers: Callable[[], T]) -> T:
    """Open a Hub id, `repo:quant`, GGUF file or folder. "auto" takes llama.cpp wherever that can run it."""
    _check_source(model)
    if choice == "transformers":
        return _needing_extra("transformers", on_transformers)
    try:
        return _needing_extra("llamacpp", on_llamacpp)
    except (UnsupportedModelError, MissingExtraError) as refusal:
        from trimtab.local.engines.hub import names_gguf

        if choice == "llamacpp" or names_gguf(model):
            raise
        try:
            engine = _needing_extra("transformers", on_transformers)
        except ModelError as failure:
            if not any(isinstance(error, MissingExtraError) for error in (refusal, failure)):
                raise
            raise ModelError(f"no engine can run {model}.\nllama.cpp: {refusal}\ntransformers: {failure}") from None
        _log.info("Running on transformers, since llama.cpp cannot: %s", str(refusal).partition(". ")[0])
        return engine


def _check_source(model: str) -> None:
    if not model.strip():  # As a path, it would be the current folder.
        raise ModelError(f"{model!r} is not a file, a folder, or a Hub id")
    try:
        Path(model).expanduser().exists()
    except (OSError, RuntimeError) as error:  # Too long, out of reach, or in the home of nobody.
        raise ModelError(f"cannot look for {brief(model)}: {getattr(error, 'strerror', error)}") from None


def _needing_extra(extra: str, open_it: Callable[[], T]) -> T:
    try:
        return open_it()
    except ModuleNotFoundError as error:
        raise MissingExtraError(extra, error.name) from None
