"""What Trimtab needs from an engine that embeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from trimtab.core.models import ModelInfo, Runtime

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trimtab.local.engines.embedding.recipe import Recipe


class EmbeddingEngine(Protocol):
    """Used from one thread at a time."""

    name: str
    info: ModelInfo
    runtime: Runtime
    context: int  # The most tokens in one text.
    recipe: Recipe
    dimensions: int  # Of a pooled vector.
    batch_size: int  # The most texts in one call of `embed`.

    def tokenize(self, text: str) -> list[int]:
        """With the markers that the model puts around a text. A marker's name inside the text is that marker."""

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        """One pooled row for each text, before the recipe's layers. Each begins with so many tokens of a prompt."""

    def close(self) -> None: ...
