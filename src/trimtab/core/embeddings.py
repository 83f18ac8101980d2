"""A request for vectors, and its result, in the one form that every API and backend uses."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trimtab.errors import RequestError, bad_field

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class EmbeddingRequest:
    """An option that is None is left to the model."""

    texts: Sequence[str]
    field: str = "input"  # Where the texts are in the caller's body, for errors.
    truncate: bool | None = None
    dimensions: int | None = None
    max_tokens: int | None = None  # Where to cut, if not at the context.
    cut_side: Literal["left", "right"] | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    spellings: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The caller's name for each option.

    def bad_option(self, option: str, rule: str) -> RequestError:
        return bad_field(self.spellings.get(option, option), getattr(self, option), rule)


@dataclass(frozen=True)
class Embeddings:
    vectors: NDArray[np.float32]  # A row for each text.
    prompt_tokens: int  # 0 if an upstream did not count them.


def check_dimensions(dimensions: object, most: int) -> None:
    if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= most):
        raise bad_field("dimensions", dimensions, f"must be an integer from 1 to {most}")


def check_truncate(truncate: object) -> None:
    """For a model's entry, in which the string "false" must not turn it on."""
    if not isinstance(truncate, bool):
        raise bad_field("truncate", truncate, "must be true or false")


def shortened_to(
    vectors: NDArray[np.float32], dimensions: int | None, *, normalize: bool = True
) -> NDArray[np.float32]:
    """Each row's first values, or all of them. `normalize` scales those to a length of 1."""
    check_dimensions(dimensions, vectors.shape[1])
    kept = vectors[:, :dimensions]
    if not normalize:
        return kept
    lengths = (kept * kept).sum(axis=1, keepdims=True) ** 0.5
    unit: NDArray[np.float32] = kept / lengths.clip(min=1e-12)
    return unit
