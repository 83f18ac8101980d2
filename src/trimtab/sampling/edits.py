"""`Edit`: what a loop changes in the logits of one draw alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trimtab.sampling.native import Logits, as_ids


@dataclass(frozen=True)
class Edit:
    """It comes before all the sampler's steps, and a trace shows it as a step of this `name`."""

    name: str
    banned: Sequence[int] = ()
    penalties: Mapping[int, float] = field(default_factory=dict)  # To subtract from these tokens' logits.

    def __bool__(self) -> bool:
        return bool(len(self.banned) or self.penalties)

    def applied(self, logits: Logits) -> Logits:
        edited = logits.copy()
        if self.penalties:
            edited[as_ids(self.penalties, len(logits), "penalties")] -= list(self.penalties.values())
        edited[as_ids(self.banned, len(logits), "banned")] = -np.inf
        return edited
