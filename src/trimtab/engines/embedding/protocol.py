"""What Trimtab needs from an engine that embeds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from trimtab.engines.protocol import ModelInfo, Runtime

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class EmbeddingEngine(Protocol):
    """Used from one thread at a time."""

    name: str
    info: ModelInfo
    runtime: Runtime
    context: int  # The most tokens in one text.
    dimensions: int
    batch_size: int  # The most texts in one call of `embed`.

    def tokenize(self, text: str) -> list[int]:
        """With the markers that the model puts around a text. A marker's name inside the text is ordinary text."""

    def embed(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """One pooled row for each text, not yet normalised."""

    def close(self) -> None: ...
