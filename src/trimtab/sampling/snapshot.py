"""`DrawSnapshot`: all that one draw depended on but the knobs, so that it can be made again under others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.sampling.edits import Edit


class DrawSnapshot(NamedTuple):
    logits: NDArray[np.float32]  # The model's own.
    prompt: NDArray[np.int32]
    inherited: NDArray[np.int32]  # The output of earlier stages,
    output: NDArray[np.int32]  # and of this one.
    choice: int
    stage: str
    drift: NDArray[np.float64]  # How far mirostat's mu and adaptive-p's average have moved from where they began.
    edits: tuple[Edit, ...]
