"""Which samplers the GPU can run, and their knobs in the form that its kernels read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.sampling.gpu import layout
from trimtab.sampling.gpu.ranking import LAST_ID
from trimtab.sampling.kernels.dispatch import MASKS
from trimtab.sampling.kernels.layout import PROTECTED
from trimtab.sampling.sampler import Sampler

_EDITS = (*MASKS, "bias", "repetition", "frequency")  # `edit_rows` runs them in this order, before all else.
_DRAW_STEPS = {"temperature", "top_k", "top_p", "min_p", "greedy"}  # `draw_rows` takes them in any order.
_READ_HISTORY = {"no_repeat_ngram", "repetition", "frequency"}
_TEMPERATURES = (1e-30, 1e30)  # Beyond these, a weight's exponent does not fit float32.
_NO_LIMIT = 2**40  # More tokens than any history holds.


def runs_on_gpu(sampler: Sampler) -> bool:
    knobs = sampler.knobs
    edits = tuple(name for name in _EDITS if name in sampler.steps)
    if sampler.steps[: len(edits)] != edits or not _DRAW_STEPS.issuperset(sampler.steps[len(edits) :]):
        return False
    if sampler.vocab_size > LAST_ID.value:
        return False
    if "grammar" in edits and "min_output_tokens" in edits:  # The minimum lapses when the grammar is complete.
        return False
    if knobs.temperature == 0:
        return True
    return knobs.min_keep <= 1 and not knobs.dynatemp_range and _TEMPERATURES[0] < knobs.temperature < _TEMPERATURES[1]


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Through pinned memory, so that the host does not wait for what the GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class DeviceProgram:
    """One sampler's knobs on a device. Jobs name it by `address`, which is valid while this object lives."""

    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        self.words = uploaded(torch.from_numpy(_encode(sampler)), device)
        self.device = device
        self.address = self.words.data_ptr()
        self.has_edits = any(name in _EDITS for name in sampler.steps)
        self.reads_history = not _READ_HISTORY.isdisjoint(sampler.steps)


def _encode(sampler: Sampler) -> NDArray[np.int64]:
    header = np.zeros(layout.HEADER_WORDS.value, np.int64)
    header.view(np.uint64)[layout.KEY.value] = sampler._state.fields["key"]
    for field, integer in _integers(sampler):
        header[field.value] = min(integer, _NO_LIMIT)
    for field, number in _floats(sampler):
        header.view(np.float64)[field.value] = number
    parts = [header]
    for field, items in _lists(sampler):
        header[field.value] = sum(map(len, parts))
        parts += [np.array([len(items)]), np.asarray(items, np.int64)]
    return np.concatenate(parts)


def _precedes(sampler: Sampler, first: str, second: str) -> bool:
    """Whether both steps are on, and in this order."""
    steps = sampler.steps
    return first in steps and second in steps[steps.index(first) :]


def _integers(sampler: Sampler) -> list[tuple[Any, int]]:
    knobs = sampler.knobs
    top_k = knobs.top_k if knobs.top_k < sampler.vocab_size else 0
    return [
        (layout.TOP_K, 1 if knobs.temperature == 0 else top_k),
        (layout.TOP_K_BEFORE_TOP_P, _precedes(sampler, "top_k", "top_p")),
        (layout.MIN_P_BEFORE_TOP_P, _precedes(sampler, "min_p", "top_p")),
        (layout.MIN_OUTPUT_TOKENS, knobs.min_output_tokens),
        (layout.NGRAM_SIZE, knobs.no_repeat_ngram_size),
        (layout.PENALTY_WINDOW, knobs.penalty_window),
        (layout.PENALIZE_PROMPT, knobs.penalize_prompt),
        (layout.COUNT_PROMPT, knobs.count_prompt),
    ]


def _floats(sampler: Sampler) -> list[tuple[Any, float]]:
    knobs = sampler.knobs

    def temperature_at(step: str) -> float:
        return knobs.temperature if _precedes(sampler, "temperature", step) else 1.0

    return [
        (layout.SCALE, 1 / (knobs.temperature or 1)),
        (layout.TOP_P, knobs.top_p),
        (layout.TOP_P_RATE, math.log2(math.e) / temperature_at("top_p")),
        (layout.MIN_P_DEPTH, -math.log(knobs.min_p) * temperature_at("min_p") if knobs.min_p else math.inf),
        (layout.REPETITION_PENALTY, knobs.repetition_penalty),
        (layout.FREQUENCY_PENALTY, knobs.frequency_penalty),
        (layout.PRESENCE_PENALTY, knobs.presence_penalty),
    ]


def _lists(sampler: Sampler) -> list[tuple[Any, Any]]:
    knobs = sampler.knobs
    arrays = sampler._state.arrays
    protected = arrays["exempt"] & PROTECTED != 0
    biases = {token: bias for token, bias in knobs.logit_bias.items() if not protected[token]}
    return [
        (layout.ALLOWED_BITS, arrays["allowed_bits"].view(np.int64) if knobs.allowed_tokens else ()),
        (layout.BANNED, knobs.banned_tokens),
        (layout.ENDS, arrays["ends"]),
        (layout.PROTECTED, np.flatnonzero(protected)),
        (layout.BIAS_TOKENS, list(biases)),
        (layout.BIAS_VALUES, np.array(list(biases.values()), np.float64).view(np.int64)),
    ]
