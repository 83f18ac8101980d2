"""What an engine says of the cost of its passes. The scheduler goes by it until it has timed them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trimtab.local.engines.protocol import Run


class EngineCosts(NamedTuple):
    row_group: int  # Kernels multiply so many tokens at once, so a pass is cheapest at a multiple of it.
    row: float  # Of each further row, in passes of one row. It is hopeful, so that a size that might pay gets timed.
    doubling_position: int  # Here a token's attention costs as much as the rest of its forward pass.
    scoring: float  # Of a token whose logits are wanted, against one whose are not.
    is_asynchronous: bool  # Whether `evaluate` returns while the pass still runs, which leaves the host free.
    skips_others_keys: bool  # In a pass whose runs differ in length, and so share one list of keys.

    def wasted_passes(self, runs: Sequence[Run]) -> float:
        """What it costs that these runs' tokens are scored against each other's keys, only to be masked."""
        if self.skips_others_keys or len({len(run.tokens) for run in runs}) == 1:
            return 0
        keys = [run.start + len(run.tokens) for run in runs]
        all_keys = sum(keys)
        scores = sum(len(run.tokens) * (all_keys - own) for run, own in zip(runs, keys, strict=True))
        return scores * self.row / self.doubling_position


# Those of a small model, and too cautious for a large one.
ON_CPU = EngineCosts(
    row_group=4, row=0.15, doubling_position=512, scoring=3, is_asynchronous=False, skips_others_keys=True
)
# Estimates, from the ratio of a card's arithmetic to its bandwidth. Tensor cores take eight rows at once.
ON_GPU = EngineCosts(
    row_group=8, row=0.01, doubling_position=8192, scoring=3, is_asynchronous=True, skips_others_keys=False
)
