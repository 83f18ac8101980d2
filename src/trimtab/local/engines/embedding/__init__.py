"""Embedding models, on either engine: a text's tokens in, one pooled vector out."""

from __future__ import annotations

import logging

from trimtab.errors import MissingExtraError, UnsupportedModelError
from trimtab.local.engines import check_source, needing_extra
from trimtab.local.engines.embedding.protocol import EmbeddingEngine
from trimtab.local.engines.hub import names_gguf
from trimtab.local.engines.protocol import EngineOptions

_log = logging.getLogger(__name__)


def open_embedding_engine(model: str, options: EngineOptions) -> EmbeddingEngine:
    """Load a Hub id, `repo:quant`, GGUF file or folder. "auto" takes llama.cpp wherever that can run it."""
    check_source(model)
    if options.engine == "transformers":
        return _on_transformers(model, options)
    try:
        return _on_llamacpp(model, options)
    except (UnsupportedModelError, MissingExtraError) as refusal:
        if options.engine == "llamacpp" or names_gguf(model):
            raise
        _log.info("Running on transformers, since llama.cpp cannot: %s", str(refusal).partition(". ")[0])
        return _on_transformers(model, options)


def _on_llamacpp(model: str, options: EngineOptions) -> EmbeddingEngine:
    with needing_extra("llamacpp"):
        from trimtab.local.engines.embedding.llamacpp import LlamaCppEmbedding

        return LlamaCppEmbedding(model, options)


def _on_transformers(model: str, options: EngineOptions) -> EmbeddingEngine:
    with needing_extra("transformers"):
        from trimtab.local.engines.embedding.transformers import TransformersEmbedding

        return TransformersEmbedding(model, options)
