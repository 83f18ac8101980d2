"""A request for vectors, and its result, in the one form that every API and backend uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from trimtab.errors import bad_field

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class EmbeddingRequest:
    texts: Sequence[str]
    field: str = "input"  # Where the texts are in the caller's body, for errors.
    truncate: bool = False
    dimensions: int | None = None


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]  # A row for each text.
    prompt_tokens: int


def check_dimensions(dimensions: object, most: int) -> None:
    if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= most):
        raise bad_field("dimensions", dimensions, f"must be an integer from 1 to {most}")


def shortened_to(vectors: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """Each row's first values, or all of them, scaled to a length of 1."""
    check_dimensions(dimensions, vectors.shape[1])
    kept = vectors[:, :dimensions]
    lengths = (kept * kept).sum(axis=1, keepdims=True) ** 0.5
    unit: NDArray[np.float32] = kept / lengths.clip(min=1e-12)
    return unit
