"""What an engine says of the cost of its passes. The scheduler goes by it until it has timed them."""

from __future__ import annotations

from typing import NamedTuple


class EngineCosts(NamedTuple):
    row_group: int  # Kernels multiply so many tokens at once, so a pass is cheapest at a multiple of it.
    row: float  # Of each further row, in passes of one row. It is hopeful, so that a size that might pay gets timed.
    doubling_position: int  # Here a token's attention costs as much as the rest of its forward pass.
    scoring: float  # Of a token whose logits are wanted, against one whose are not.
    is_asynchronous: bool  # Whether `evaluate` returns while the pass still runs, which leaves the host free.


# Those of a small model, and too cautious for a large one.
ON_CPU = EngineCosts(row_group=4, row=0.15, doubling_position=512, scoring=3, is_asynchronous=False)
# Estimates, from the ratio of a card's arithmetic to its bandwidth. Tensor cores take eight rows at once.
ON_GPU = EngineCosts(row_group=8, row=0.01, doubling_position=8192, scoring=3, is_asynchronous=True)
