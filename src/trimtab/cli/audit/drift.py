"""Weighing how far an endpoint's logits stray from the reference's.

Each of its logits is taken to be the reference's plus Gumbel noise of scale s. So the gap between two is off by a
logistic error, whose mean size, 2 ln(2) s, is the drift; and it chooses a token with probability softmax(scores / s).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from trimtab.cli.audit.findings import Verdict
from trimtab.cli.reports.figures import Figure

ROUNDING = 0.2  # Other kernels, bfloat16 and 8-bit weights drift less.
SUSPECT = 0.25  # Between the two there is no verdict.
# By Ville's inequality, odds of n to 1 against the truth are reached once in n runs, however often they are looked at.
_ODDS_TO_ACCUSE = 10_000
_ODDS_TO_CLEAR = 100
_DRIFTS = np.geomspace(0.002, 20, 241)
_SCALES = _DRIFTS / (2 * np.log(2))
# So many tokens may be misread, and then stray by this scale. Thus no few tokens can decide.
_MISREAD_SHARE = 0.01
_MISREAD_SCALE = 3
_RIVALS = 16


class DriftEvidence:
    """The log likelihood of each drift, given the tokens so far."""

    def __init__(self) -> None:
        self.tokens = 0
        self._likelihoods = np.zeros(len(_DRIFTS))

    def see_gap(self, error: float) -> None:
        """`error` is its gap between two tokens' logprobs, less the reference's."""
        scales = np.append(_SCALES, _MISREAD_SCALE)
        size = abs(error) / scales
        self._add(-size - 2 * np.log1p(np.exp(-size)) - np.log(scales))

    def see_choice(self, scores: NDArray[np.float64], chosen: int) -> None:
        """The reference would have chosen the token with the highest score."""
        scales = np.append(_SCALES, _MISREAD_SCALE)
        rivals = np.union1d(np.argpartition(scores, -_RIVALS)[-_RIVALS:], [chosen])
        self._add(-np.logaddexp.reduce((scores[rivals] - scores[chosen])[:, None] / scales))

    @property
    def verdict(self) -> Verdict:
        if self._log_odds(_DRIFTS > SUSPECT) >= np.log(_ODDS_TO_ACCUSE):
            return "differs"
        return "same" if self._log_odds(_DRIFTS < ROUNDING) >= np.log(_ODDS_TO_CLEAR) else "unknown"

    @property
    def drift(self) -> Figure:
        weights = np.exp(self._likelihoods - self._likelihoods.max())
        mean = np.average(_DRIFTS, weights=weights)
        return Figure(float(mean), float(np.sqrt(np.average((_DRIFTS - mean) ** 2, weights=weights))))

    def _add(self, likelihoods: NDArray[np.float64]) -> None:
        """The last is that of a token which was misread."""
        self.tokens += 1
        misread = np.log(_MISREAD_SHARE) + likelihoods[-1]
        self._likelihoods += np.logaddexp(np.log1p(-_MISREAD_SHARE) + likelihoods[:-1], misread)

    def _log_odds(self, among: NDArray[np.bool_]) -> float:
        """That the drift is one of these, against the likeliest of the others."""
        mean = np.logaddexp.reduce(self._likelihoods[among]) - np.log(among.sum())
        return float(mean - self._likelihoods[~among].max())
