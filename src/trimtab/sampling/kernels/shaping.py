"""Steps that reshape the whole distribution, two of which learn from what was drawn."""

from __future__ import annotations

import math

import numpy as np

from trimtab.sampling.kernels.dispatch import step
from trimtab.sampling.kernels.history import AVERAGE, MU, feedback_of, feedback_probabilities_of
from trimtab.sampling.kernels.jit import inlined, kernel
from trimtab.sampling.kernels.layout import Row, State, floats, int64, integers
from trimtab.sampling.kernels.ranking import keep_best, keep_weights_from, sorted_best
from trimtab.sampling.kernels.row import MASKED, count_alive, logits_of, saturate, scan
from trimtab.sampling.kernels.weights import entropy, mass, weigh


@step
@kernel
def temperature(row: Row, state: State) -> None:
    value = state.temperature
    count = count_alive(row) if state.dynatemp_range > 0 else 0
    if count > 1:
        low = max(value - state.dynatemp_range, 0.0)
        high = min(value + state.dynatemp_range, 1e300)
        value = low + (high - low) * (entropy(row)[0] / math.log(count)) ** state.dynatemp_exponent
    row.scale = min(row.scale / value, 1e300)


@step
@kernel
def smoothing(row: Row, state: State) -> None:
    logits = logits_of(row)
    own = floats(row.own, row.count)
    top = np.float64(row.top)
    scale = min(row.scale, 1e60)
    factor = min(state.smoothing_factor, 1e60)
    square = factor * (3 - state.smoothing_curve) / 2
    cube = factor * (state.smoothing_curve - 1) / 2
    for index in range(len(logits)):
        gap = top - logits[index]
        bent = saturate(top - gap * gap * scale * (square + cube * gap * scale))
        own[index] = bent if logits[index] != MASKED else MASKED
    row.logits = row.own
    scan(row)


@kernel
def _save_probabilities(row: Row, state: State, which: int) -> float:
    """Keep every candidate's probability, since later steps may change it before the draw. Returns Z."""
    total = mass(row)
    saved = feedback_probabilities_of(state)[which]
    weights = weigh(row, logits_of(row))
    share = np.float32(1 / total)
    if row.listed:
        for index, token in enumerate(integers(row.ids, row.count)):
            saved[token] = weights[index] * share
    else:
        for index in range(len(weights)):
            saved[index] = weights[index] * share
    return total


@inlined
def _zipf_count(row: Row, state: State, mu: float) -> int:
    """Mirostat 1: fit Zipf's exponent to the best hundred tokens, and solve for the k whose surprise is mu."""
    logits = sorted_best(row, int64(100))
    products = 0.0
    squares = 0.0
    for index in range(len(logits) - 1):
        log_ratio = math.log((index + 2) / (index + 1))
        products += log_ratio * (np.float64(logits[index]) - logits[index + 1]) * row.scale
        squares += log_ratio * log_ratio
    exponent = products / squares
    count = ((exponent - 1) * 2.0**mu / (1 - float(state.vocab_size) ** (1 - exponent))) ** (1 / exponent)
    return int(min(count, row.count)) if count >= 1 else 1


@step
@kernel
def mirostat(row: Row, state: State) -> None:
    mu = feedback_of(state)[MU]
    if state.mirostat == 1:
        keep_best(row, max(_zipf_count(row, state, mu), state.min_keep))
    else:
        keep_weights_from(row, 2.0**-mu * mass(row), state.min_keep)
    _save_probabilities(row, state, int64(MU))


@step
@kernel
def adaptive_p(row: Row, state: State) -> None:
    share = 1 / _save_probabilities(row, state, int64(AVERAGE))
    aim = min(max(2 * state.adaptive_target - feedback_of(state)[AVERAGE], 0.0), 1.0)
    logits = logits_of(row)
    weights = floats(row.weights, row.count)
    own = floats(row.own, row.count)
    for index in range(len(logits)):
        miss = abs(weights[index] * share - aim) * (1 / 0.3)
        peaked = np.float32(5 - 10 * miss * miss / (1 + miss))
        own[index] = peaked if logits[index] != MASKED else MASKED
    row.logits = row.own
    row.scale = 1.0
    scan(row)


@kernel
def learn(state: State, token: int) -> None:
    """Update the feedback steps, just after a drawn token was pushed."""
    if state.feedback_probabilities == 0:
        return
    feedback = feedback_of(state)
    saved = feedback_probabilities_of(state)
    if state.mirostat:
        surprise = -math.log2(max(np.float64(saved[MU, token]), 1e-38))
        feedback[MU] = min(max(feedback[MU] - state.mirostat_eta * (surprise - state.mirostat_tau), -1e300), 1e300)
    if state.adaptive_target >= 0:
        feedback[AVERAGE] += (1 - state.adaptive_decay) * (saved[AVERAGE, token] - feedback[AVERAGE])
