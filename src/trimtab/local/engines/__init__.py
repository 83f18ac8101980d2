"""Engines run the model's forward pass, and nothing else."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.errors import MissingExtraError, ModelError, UnsupportedModelError, brief
from trimtab.local.engines.protocol import Engine, EngineOptions

_log = logging.getLogger(__name__)


def open_engine(model: str, options: EngineOptions, meanwhile: Callable[[], object] = lambda: None) -> Engine:
    """Load a Hub id, `repo:quant`, GGUF file or folder. "auto" takes llama.cpp wherever that can run it.

    An engine that has to wait for native code calls `meanwhile`, on this thread.
    """
    check_source(model)
    if options.engine == "transformers":
        return _open_transformers(model, options)
    try:
        return _open_llamacpp(model, options, meanwhile)
    except (UnsupportedModelError, MissingExtraError) as refusal:
        from trimtab.local.engines.hub import names_gguf

        if options.engine == "llamacpp" or names_gguf(model):
            raise
        try:
            engine = _open_transformers(model, options)
        except ModelError as failure:
            if not any(isinstance(error, MissingExtraError) for error in (refusal, failure)):
                raise
            raise ModelError(f"no engine can run {model}.\nllama.cpp: {refusal}\ntransformers: {failure}") from None
        _log.info("Running on transformers, since llama.cpp cannot: %s", str(refusal).partition(". ")[0])
        return engine


def check_source(model: str) -> None:
    if not model.strip():  # As a path, it would be the current folder.
        raise ModelError(f"{model!r} is not a file, a folder, or a Hub id")
    try:
        Path(model).expanduser().exists()
    except (OSError, RuntimeError) as error:  # Too long, out of reach, or in the home of nobody.
        raise ModelError(f"cannot look for {brief(model)}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(extra, error.name) from None


def _open_llamacpp(model: str, options: EngineOptions, meanwhile: Callable[[], object]) -> Engine:
    with needing_extra("llamacpp"):
        from trimtab.local.engines.llamacpp.opening import open_llamacpp

        return open_llamacpp(model, options, meanwhile)


def _open_transformers(model: str, options: EngineOptions) -> Engine:
    with needing_extra("transformers"):
        from trimtab.local.engines.transformers.engine import open_transformers

        return open_transformers(model, options)
