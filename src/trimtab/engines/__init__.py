"""Engines run the model's forward pass, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.engines.protocol import Engine, EngineOptions
from trimtab.errors import MissingExtraError, ModelError, UnsupportedModelError

_log = logging.getLogger(__name__)


def open_engine(model: str, options: EngineOptions) -> Engine:
    """Load a Hub id, `repo:quant`, GGUF file or folder. "auto" takes llama.cpp wherever that can run it."""
    if options.engine != "auto":
        return _open_llamacpp(model, options) if options.engine == "llamacpp" else _open_transformers(model, options)
    try:
        return _open_llamacpp(model, options)
    except (UnsupportedModelError, MissingExtraError) as refusal:
        if model.endswith(".gguf") or ":" in model.rpartition("/")[2]:
            raise
        try:
            engine = _open_transformers(model, options)
        except MissingExtraError as missing:
            raise ModelError(f"{refusal}\nThe transformers engine is not there either: {missing}") from None
        _log.info("Running on transformers, since llama.cpp cannot: %s", str(refusal).partition(". ")[0])
        return engine


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(extra, error.name) from None


def _open_llamacpp(model: str, options: EngineOptions) -> Engine:
    with _needing("llamacpp"):
        from trimtab.engines.llamacpp.engine import LlamaCppEngine
        from trimtab.engines.llamacpp.sources import gguf_for

        return LlamaCppEngine(gguf_for(model, options.dtype), options)


def _open_transformers(model: str, options: EngineOptions) -> Engine:
    with _needing("transformers"):
        from trimtab.engines.transformers.engine import TransformersEngine

        return TransformersEngine(model, options)
