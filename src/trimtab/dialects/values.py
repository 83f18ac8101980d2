"""Ways of spelling a value that several APIs share, as `Field.read` functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def meaning(sentinel: int, instead: object) -> Callable[[Any], Any]:
    """For an API in which one integer, such as -1, stands for something else."""
    return lambda value: instead if type(value) is int and value == sentinel else value


def signed_seed(value: Any) -> Any:
    """An unsigned 64-bit seed, as the signed one with the same bits."""
    if type(value) is not int or not 0 <= value < 2**64:
        raise ValueError("must be an unsigned 64-bit integer")
    return value - 2**64 if value >= 2**63 else value
