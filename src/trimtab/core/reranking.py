"""A request to score texts against a query. It goes an embedding's way, and its vectors have one value: the score."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trimtab.core.embeddings import EmbeddingRequest

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class RerankRequest(EmbeddingRequest):
    """`max_tokens` is for a whole pair. `normalize` asks for a score from 0 to 1, or if False for the logit."""

    query: str
    max_document_tokens: int | None = None


def sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """In a form that cannot overflow, and in which low scores stay apart."""
    import numpy as np

    scores: NDArray[np.float32] = np.exp(-np.logaddexp(0, -logits))
    return scores
