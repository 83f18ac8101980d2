"""A cache of transformers for each slot, and their union for a batch.

A batch is padded on the left, as in `generate`, which is the one layout that every architecture supports.
Keys and values are never changed in place, so caches may share them. Recurrent states are, so they are cloned.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils

_FULL: Any = cache_utils.DynamicLayer
_WINDOWED = cache_utils.DynamicSlidingWindowLayer
_PER_TOKEN = {_FULL, cache_utils.DummyLayer}
_JOINABLE = {*_PER_TOKEN, cache_utils.LinearAttentionLayer, cache_utils.LinearAttentionAndFullAttentionLayer}
_Combine = Callable[[list[torch.Tensor]], torch.Tensor]


class SlotCaches:
    """Slots that were decoded together stay in one cache until one of them is wanted apart."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._caches: dict[int, Any] = {}
        self._padding: dict[int, int] = {}  # Of each slot in the joined cache, in the order of its rows.
        self._joined: Any = None
        kinds = {type(layer) for layer in self._empty().layers}
        self.rewinds = kinds <= _PER_TOKEN
        self._joinable = kinds <= _JOINABLE
        self.attends = any(issubclass(kind, _FULL) for kind in kinds)

    def of(self, lengths: dict[int, int]) -> Any:
        """The cache with a row for each slot of these lengths, for the model to extend."""
        if len(lengths) == 1:
            return self._own(*lengths)
        if list(lengths) != list(self._padding):
            if not self._joinable:
                raise NotImplementedError("this kind of cache cannot be batched")
            self._part()
            self._joined = _combined([self._own(slot) for slot in lengths], _left_padded, torch.cat)
            for slot, length in lengths.items():
                self._padding[slot] = max(lengths.values()) - length
                del self._caches[slot]
        return self._joined

    def truncate(self, slot: int, length: int) -> int:
        cache = self._own(slot)
        if length and self.rewinds:
            self._caches[slot] = _combined([cache], lambda parts: parts[0][:, :, :length], torch.cat)
            return length
        del self._caches[slot]
        return 0

    def copy(self, source: int, target: int) -> None:
        cache = self._own(source)
        if self._joinable:
            self._caches[target] = _combined([cache], lambda parts: parts[0], torch.cat)
        else:
            self._caches[target] = copy.deepcopy(cache)

    def _empty(self) -> Any:
        """A sliding window keeps every token too, so that it can be cut back. The model's mask does the sliding."""
        cache: Any = cache_utils.DynamicCache(config=self._config)
        cache.layers = [_FULL() if type(layer) is _WINDOWED else layer for layer in cache.layers]
        return cache

    def _own(self, slot: int) -> Any:
        if slot in self._padding:
            self._part()
        if slot not in self._caches:
            self._caches[slot] = self._empty()
        return self._caches[slot]

    def _part(self) -> None:
        self._caches |= {slot: _row(self._joined, row, self._padding[slot]) for row, slot in enumerate(self._padding)}
        self._padding = {}
        self._joined = None


def _row(cache: Any, row: int, padding: int) -> Any:
    """Cloned, since a view would keep the whole batch in memory."""
    return _combined(
        [cache],
        lambda parts: parts[0][row, None, :, padding:].clone(),
        lambda parts: parts[0][row, None].clone(),
        dropped=padding,
    )


def _left_padded(parts: list[torch.Tensor]) -> torch.Tensor:
    longest = max(part.shape[2] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, 0, longest - part.shape[2], 0)) for part in parts])


def _combined(caches: list[Any], tokens: _Combine, states: _Combine, dropped: int = 0) -> Any:
    """A cache like the first, whose every tensor is made from the same tensor of each."""
    result = copy.copy(caches[0])
    result.layers = []
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        merged = copy.copy(layers[0])
        for name, value in vars(layers[0]).items():
            values = [vars(layer)[name] for layer in layers]
            if name in ("keys", "values") and value is not None:
                value = tokens(values)
            elif name in ("conv_states", "recurrent_states"):
                value = {key: None if value[key] is None else states([each[key] for each in values]) for key in value}
            elif name == "cumulative_length_linear":  # A recurrent layer's length, which counts padding as keys do.
                value = max(values) - dropped
            else:
                value = copy.deepcopy(value)
            setattr(merged, name, value)
        result.layers.append(merged)
    return result
