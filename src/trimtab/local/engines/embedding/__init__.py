"""Embedding models and cross-encoders, on either engine: a text's tokens in, one pooled vector or score out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from trimtab.core.models import ModelInfo, Runtime
from trimtab.local.engines import on_chosen_engine
from trimtab.local.engines.protocol import EngineOptions

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trimtab.local.engines.embedding.pairs import PairForm
    from trimtab.local.engines.embedding.recipe import Recipe


class EmbeddingEngine(Protocol):
    """Used from one thread at a time."""

    name: str
    info: ModelInfo
    runtime: Runtime
    context: int  # The most tokens in one text.
    recipe: Recipe
    pair_form: PairForm | None  # Only a cross-encoder has one. Its vector is one logit.
    dimensions: int  # Of a pooled vector.
    batch_size: int  # The most texts in one call of `embed`.

    def tokenize(self, text: str) -> list[int]:
        """With the markers that the model puts around a text. A marker's name inside the text is that marker."""

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        """One pooled row for each text, before the recipe's layers. Each begins with so many tokens of a prompt."""

    def close(self) -> None: ...


def open_embedding_engine(model: str, options: EngineOptions) -> EmbeddingEngine:
    def on_llamacpp() -> EmbeddingEngine:
        from trimtab.local.engines.embedding.llamacpp import LlamaCppEmbedding

        return LlamaCppEmbedding(model, options)

    def on_transformers() -> EmbeddingEngine:
        from trimtab.local.engines.embedding.transformers import TransformersEmbedding

        return TransformersEmbedding(model, options)

    return on_chosen_engine(model, options.engine, on_llamacpp, on_transformers)
