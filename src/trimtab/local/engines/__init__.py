"""Engines run the model's forward pass, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from trimtab.errors import MissingEngineError, ModelError, UnsupportedModelError, brief
from trimtab.local.engines.protocol import NO_PROJECTOR, Engine, EngineOptions

T = TypeVar("T")
_log = logging.getLogger(__name__)


def open_engine(model: str, options: EngineOptions, meanwhile: Callable[[], object] = lambda: None) -> Engine:
    """An engine that has to wait for native code calls `meanwhile`, on this thread."""

    def on_llamacpp() -> Engine:
        from trimtab.local.engines.llamacpp.engine import open_llamacpp

        return open_llamacpp(model, options, meanwhile)

    def on_transformers() -> Engine:
        if options.lora or options.projector not in (None, NO_PROJECTOR):
            raise ModelError(f"{'an adapter' if options.lora else 'a projector'} needs a model that runs on llama.cpp")
        from trimtab.local.engines.transformers.engine import open_transformers

        return open_transformers(model, options)

    return on_chosen_engine(model, options.engine, on_llamacpp, on_transformers)


def on_chosen_engine(model: str, choice: str, on_llamacpp: Callable[[], T], on_transformers: Callable[[], T]) -> T:
    """Open a Hub id, `repo:quant`, GGUF file or folder. "auto" takes llama.cpp wherever that can run it."""
    _check_source(model)
    if choice == "transformers":
        return _needing_extra(on_transformers)
    try:
        return on_llamacpp()
    except (UnsupportedModelError, MissingEngineError) as refusal:
        from trimtab.local.engines.hub import names_gguf

        if choice == "llamacpp" or names_gguf(model):
            raise
        try:
            engine = _needing_extra(on_transformers)
        except ModelError as failure:
            if not any(isinstance(error, MissingEngineError) for error in (refusal, failure)):
                raise
            raise ModelError(f"no engine can run {model}.\nllama.cpp: {refusal}\ntransformers: {failure}") from None
        _log.info("Running on transformers: %s", str(refusal).partition(". ")[0])
        return engine


def _check_source(model: str) -> None:
    if not model.strip():  # As a path, it would be the current folder.
        raise ModelError(f"{model!r} is not a file, a folder, or a Hub id")
    try:
        Path(model).expanduser().exists()
    except (OSError, RuntimeError) as error:  # Too long, out of reach, or in the home of nobody.
        raise ModelError(f"cannot look for {brief(model)}: {getattr(error, 'strerror', error)}") from None


def _needing_extra(open_it: Callable[[], T]) -> T:
    try:
        return open_it()
    except ModuleNotFoundError as error:
        raise MissingEngineError(
            f"this needs the transformers extra ({error.name} is not installed). "
            "In Trimtab's source folder, run: pip install '.[transformers]'"
        ) from None
