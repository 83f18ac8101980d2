"""The `infill` step that editors ask for: end early when unsure, and else keep only confident text."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from trimtab.knobs import History
from trimtab.text.tokenizer import Tokenizer

_CONFIDENT = 0.2
_MOST_MERGED = 256  # Merging compares every pair, and lesser tokens add too little to matter.


class InfillStep:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._pieces = tokenizer.pieces
        self._ends = list(tokenizer.end_tokens)

    def __call__(self, logits: NDArray[np.float32], history: History) -> NDArray[np.float64]:
        ids = np.flatnonzero(logits > -np.inf)
        weights = np.exp(logits[ids].astype(np.float64) - logits.max())
        probabilities = weights / weights.sum()
        is_end = np.isin(ids, self._ends)
        ends = dict(zip(ids[is_end].tolist(), probabilities[is_end].tolist(), strict=True))
        kept = ends
        if 3 * sum(ends.values()) * len(ids) <= probabilities[~is_end].sum():
            merged = self._merged(ids[~is_end], probabilities[~is_end])
            text = {token: share for token, share in merged.items() if share >= _CONFIDENT}
            floor = (sum(text.values()) + sum(ends.values())) / (len(text) + 1)
            kept = ends | {token: share for token, share in text.items() if share >= floor}
            # Unsure, so end; but an earlier step may have cut every end token, and a cut is final.
            kept = kept or {max(merged, key=merged.__getitem__): 1.0}
        result = np.full(len(logits), -np.inf)
        result[list(kept)] = np.log(np.maximum(list(kept.values()), 1e-300))
        return result

    def _merged(self, ids: NDArray[np.intp], probabilities: NDArray[np.float64]) -> dict[int, float]:
        """Where one token's text begins another's, the likelier takes both probabilities."""
        best = np.argsort(-probabilities, kind="stable")[:_MOST_MERGED]
        shares: dict[int, float] = dict(zip(ids[best].tolist(), probabilities[best].tolist(), strict=True))
        for short in list(shares):
            for long in list(shares):
                piece = self._pieces[short]
                if short != long and short in shares and piece and self._pieces[long].startswith(piece):
                    winner, loser = (long, short) if shares[long] > shares[short] else (short, long)
                    shares[winner] += shares.pop(loser)
        return shares
