"""The GPUs that llama.cpp's back ends offer."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple, TypeAlias

import trimtab_engine

from trimtab.errors import RequestError, UnsupportedModelError
from trimtab.local.engines.llamacpp import cuda
from trimtab.local.engines.llamacpp.library import native, start
from trimtab.local.engines.protocol import EngineOptions

_DISCRETE, _INTEGRATED = 1, 2  # In ggml_backend_dev_type.


class Memory(NamedTuple):
    free: int
    total: int


class Card(NamedTuple):
    handle: int
    name: str

    def memory(self) -> Memory:
        free, total = c_size_t(), c_size_t()
        ask = native("ggml-base", "ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
        ask(self.handle, ctypes.byref(free), ctypes.byref(total))
        return Memory(free.value, total.value)


# How many layers each card has, in the layers' order. The output counts as one, and the CPU keeps the first ones.
Placement: TypeAlias = Mapping[Card, int]


def cards_for(options: EngineOptions) -> list[Card]:
    """Those that a model may use. Raises if the options insist on one that is not there."""
    start()
    if options.wants_cpu:
        return []
    cards = _all_cards()
    if options.device == "auto":
        return cards
    if not cards:
        raise UnsupportedModelError(f"llama.cpp finds no GPU for device={options.device!r}. {how_to_use_a_gpu()}")
    index = options.device.partition(":")[2]
    if index and int(index) >= len(cards):
        raise RequestError(
            f"device={options.device!r}: llama.cpp's last GPU is number {len(cards) - 1}", param="device"
        )
    return [cards[int(index)]] if index else cards


def how_to_use_a_gpu() -> str:
    """For a llama.cpp that finds none."""
    if "cuda" in trimtab_engine.BACK_ENDS:
        return "Its CUDA back end finds no card: check CUDA_VISIBLE_DEVICES, and that the driver suits the toolkit."
    if not cuda.cards():
        return "`trimtab build-engine` compiles it for an NVIDIA card, or for the back end that CMAKE_ARGS names."
    if cuda.compiler() is None:
        return "Install the CUDA toolkit, or name its nvcc in CUDACXX, and then run: trimtab build-engine"
    return "To compile llama.cpp for it, run: trimtab build-engine"


def _all_cards() -> list[Card]:
    """Integrated ones only where there is no other. All are of one back end, since two may offer the same card."""
    count = native("ggml", "ggml_backend_dev_count", c_size_t)()
    devices = list(map(native("ggml", "ggml_backend_dev_get", c_void_p, c_size_t), range(count)))
    kind_of = native("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)
    back_end_of = native("ggml-base", "ggml_backend_dev_backend_reg", c_void_p, c_void_p)
    name_of = native("ggml-base", "ggml_backend_dev_description", c_char_p, c_void_p)
    discrete, integrated = ([each for each in devices if kind_of(each) == kind] for kind in (_DISCRETE, _INTEGRATED))
    gpus = discrete or integrated
    return [
        Card(gpu, name_of(gpu).decode(errors="replace")) for gpu in gpus if back_end_of(gpu) == back_end_of(gpus[0])
    ]
