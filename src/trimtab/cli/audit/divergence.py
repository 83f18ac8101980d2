"""How far a model's distributions are from the reference's, at each token of the reference's replies.

The reference's wait in a file, so that the two models are never loaded together.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.cli.audit.findings import KL, KL_TAIL, PERPLEXITY, RATIO, TOP1
from trimtab.cli.audit.scoring import Scorer
from trimtab.cli.batch.lines import CHAT
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.samples import samples_in
from trimtab.cli.reports.figures import Figure, Measure
from trimtab.cli.writing import writing

_RARE = np.exp(-16)  # The tokens below this probability count as one. llama-perplexity leaves them out.
_LEAST = 1e-30  # Any probability is taken to be this at least, so that every figure is finite.
_RESAMPLES = 200


def _exp_of_mean(surprises: NDArray[np.float64]) -> Any:
    """Which token ended a reply is not known, so its surprise is NaN."""
    return np.exp(np.nansum(surprises) / max(np.isfinite(surprises).sum(), 1))


# Each is a statistic of one column of the scores.
_STATISTICS: dict[Measure, tuple[int, Callable[[NDArray[np.float64]], Any]]] = {
    KL: (0, np.mean),
    KL_TAIL: (0, lambda divergences: np.quantile(divergences, 0.99)),
    TOP1: (1, np.mean),
    PERPLEXITY: (2, _exp_of_mean),
    RATIO: (3, _exp_of_mean),
}


class _Distribution(NamedTuple):
    """The reference's distribution before one token."""

    common: NDArray[np.int32]  # The tokens that are not rare,
    shares: NDArray[np.float32]  # their probabilities, and last that of all the others.
    favourite: int
    surprise: float  # At the token that came.


class _ScoredReply(NamedTuple):
    line: int
    prompt: list[int]
    tokens: list[int]
    positions: list[_Distribution]  # One more than the tokens, if the model then ended the reply.


class Baseline:
    def __init__(self, path: Path, reference: Scorer, entries: Iterable[Held]) -> None:
        self._path = path
        self._pieces = list(reference.tokenizer.pieces)
        self._count = 0
        scores = _Scores()
        with writing(path), path.open("wb") as file:
            for reply, context in _replies(reference, entries):
                for index, probabilities in enumerate(map(_softmax, reference.rows(reply.prompt, context))):
                    common = np.flatnonzero(probabilities >= _RARE).astype(np.int32)
                    shares = _shares(probabilities, common)
                    surprise = _surprise(reply, index, probabilities)
                    reply.positions.append(_Distribution(common, shares, int(probabilities.argmax()), surprise))
                    scores.add(reply, index, probabilities)
                pickle.dump(reply, file)
                self._count += 1
        self.tokens = scores.count
        self.figures = scores.figures([PERPLEXITY])

    def compared_with(self, candidate: Scorer) -> tuple[int, dict[Measure, Figure]]:
        """How many tokens were compared, and the figures."""
        scores = _Scores()
        with self._path.open("rb") as file:
            for _ in range(self._count):
                reply: _ScoredReply = pickle.load(file)
                context = reply.tokens[: len(reply.positions) - 1]
                if len(reply.prompt) + len(context) <= candidate.context:
                    for index, row in enumerate(candidate.rows(reply.prompt, context)):
                        scores.add(reply, index, _softmax(row))
        return scores.count, scores.figures(_STATISTICS)

    def shares_vocabulary(self, candidate: Scorer) -> bool:
        """Two files of one model may spell its unused tokens differently."""
        pieces = candidate.tokenizer.pieces
        unlike = sum(ours != theirs for ours, theirs in zip(self._pieces, pieces, strict=False))
        return len(pieces) == len(self._pieces) and unlike <= len(pieces) // 100


class _Scores:
    """For each token: the divergence, whether the favourites agree, the surprise, and its excess."""

    def __init__(self) -> None:
        self.count = 0
        self._by_line: dict[int, list[tuple[float, ...]]] = {}

    def add(self, reply: _ScoredReply, index: int, probabilities: NDArray[np.float64]) -> None:
        common, shares, favourite, expected = reply.positions[index]
        divergence = abs(float(np.sum(shares * np.log(shares.astype(np.float64) / _shares(probabilities, common)))))
        surprise = _surprise(reply, index, probabilities)
        scores = divergence, float(probabilities.argmax() == favourite), surprise, surprise - expected
        self._by_line.setdefault(reply.line, []).append(scores)
        self.count += 1

    def figures(self, measures: Iterable[Measure]) -> dict[Measure, Figure]:
        """A line's tokens are not independent, so the errors come from resampling whole lines."""
        lines = [np.array(scores) for scores in self._by_line.values()]
        if not lines:
            return {}
        picks = np.random.default_rng(0).integers(len(lines), size=(_RESAMPLES, len(lines)))
        figures = {}
        for measure in measures:
            column, statistic = _STATISTICS[measure]
            values = [line[:, column] for line in lines]
            resampled = [statistic(np.concatenate([values[index] for index in pick])) for pick in picks]
            error = float(np.std(resampled)) if len(lines) > 1 else None
            figures[measure] = Figure(float(statistic(np.concatenate(values))), error)
        return figures


def _replies(reference: Scorer, entries: Iterable[Held]) -> Iterator[tuple[_ScoredReply, list[int]]]:
    """Each has no positions yet, and comes with those of its tokens that the model has to read."""
    for task, entry in entries:
        for sample in samples_in(task, entry):
            plan = reference.plan((task, entry))
            if plan.tiles:  # Only its text could be read again.
                continue
            prompt = plan.prompt
            tokens = reference.listed_ids(sample.tokens) or reference.encoded(sample, is_chat=task.line.path == CHAT)
            context = tokens[:-1] if sample.is_cut_off else tokens
            yield _ScoredReply(task.line.index, prompt, tokens, []), context[: reference.context - len(prompt)]


def _softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    probabilities: NDArray[np.float64] = weights / weights.sum()
    return probabilities


def _surprise(reply: _ScoredReply, index: int, probabilities: NDArray[np.float64]) -> float:
    return -math.log(max(probabilities[reply.tokens[index]], _LEAST)) if index < len(reply.tokens) else math.nan


def _shares(probabilities: NDArray[np.float64], common: NDArray[np.int32]) -> NDArray[np.float32]:
    """Both models' are rounded alike, so that equal logits diverge by exactly 0."""
    kept = probabilities[common]
    return np.maximum(np.append(kept, 1 - kept.sum()), _LEAST).astype(np.float32)
