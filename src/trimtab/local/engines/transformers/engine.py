"""The transformers engine."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from trimtab.core.models import ModelInfo
from trimtab.errors import GenerationError, ModelError
from trimtab.local.engines.account import ACCOUNT, SHARE_ALONE
from trimtab.local.engines.checked import CheckedEngine
from trimtab.local.engines.costs import ON_CPU, ON_GPU
from trimtab.local.engines.probes import on_a_passing_thread, with_isolation_tried
from trimtab.local.engines.protocol import EngineOptions, Run
from trimtab.local.engines.transformers import loading, sizing
from trimtab.local.engines.transformers.abilities import PROBE_LENGTH, Abilities, find_abilities
from trimtab.local.engines.transformers.caches import SlotCaches
from trimtab.text.tokenizer import Tokenizer

_SMALL_CHUNK = 128  # Keeps a long prompt on a CPU from stalling the other slots.
_log = logging.getLogger(__name__)


def open_transformers(model: str, options: EngineOptions) -> TransformersEngine:
    device = loading.device_for(options)
    folder = loading.folder_for(model, options)
    size, context, _ = sizing.language_need(folder, options, ACCOUNT.room(options.memory), SHARE_ALONE)
    context = context or sizing.context_on_gpu(folder, options, device)
    with ExitStack() as stack:
        stack.enter_context(ACCOUNT.claim(size, options.memory))
        engine = _loaded(model, folder, device, context, options)
        engine.resources = stack.pop_all()
        return engine


def _loaded(model: str, folder: Path, device: torch.device, context: int, options: EngineOptions) -> TransformersEngine:
    if options.threads:  # For the whole process: PyTorch has no narrower setting.
        torch.set_num_threads(options.threads)
    network = loading.load_network(folder, transformers.AutoModelForCausalLM, device, options)
    make = partial(TransformersEngine, network, *loading.load_text_side(folder, network, options))
    tolerance = 1e-4 if network.dtype == torch.float32 else 0.05
    try:
        abilities = on_a_passing_thread(lambda: find_abilities(partial(make, 2, PROBE_LENGTH), tolerance))
    except Exception as error:
        raise ModelError(f"transformers loads {model}, but cannot run it: {error!r}") from error
    if not abilities.caches:
        _log.warning("%s cannot keep a cache for each slot, so every token evaluates the whole text again.", model)
    engine = make(options.slots, context, abilities)
    if options.repeatable:
        engine.runtime = on_a_passing_thread(lambda: with_isolation_tried(engine, PROBE_LENGTH, "use a GGUF file"))
    return engine


class TransformersEngine(CheckedEngine):
    """Takes the fastest way that the model's `abilities` allow."""

    name = "transformers"
    mixes_runs = False

    def __init__(
        self, network: Any, tokenizer: Tokenizer, info: ModelInfo, slots: int, context: int, abilities: Abilities
    ) -> None:
        self.abilities = abilities
        self.resources = ExitStack()
        self._network = network
        self._device = network.device
        chunk = _SMALL_CHUNK if self._device.type == "cpu" and abilities.extends else sizing.LARGEST_CHUNK
        super().__init__(tokenizer, info, slots, context, chunk)
        self.costs = ON_CPU if self._device.type == "cpu" else ON_GPU._replace(is_asynchronous=False)
        self._takes = set(inspect.signature(network.forward).parameters)
        # A model's own code may still use the older name.
        self._cache_argument = "past_key_values" if "past_key_values" in self._takes else "cache"
        self._caches = SlotCaches(network.config) if abilities.caches else None
        rewinds = self._caches is not None and self._caches.rewinds and abilities.extends
        self.runtime = replace(loading.runtime_on(self._device, info), rewinds=rewinds)

    def _evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        if self.abilities.batches and all(run.start and len(run.tokens) == 1 for run in runs):
            lengths = {run.slot: run.start for run in runs}
            return list(self._forward(lengths, [list(run.tokens) for run in runs], 1)[:, None])
        return [self._alone(run) for run in runs]

    def _alone(self, run: Run) -> NDArray[np.float32]:
        slot, start, tokens, outputs, _, _ = run
        if self._caches is None or self.abilities.extends or not start:
            return self._forward({slot: start}, [list(tokens)], outputs)
        rows = [self._forward({slot: start + index}, [[token]], 1) for index, token in enumerate(tokens)]
        return np.concatenate(rows[-outputs:])

    def _truncate(self, slot: int, length: int) -> int:
        with _running():
            return length if self._caches is None else self._caches.truncate(slot, length)

    def _copy(self, source: int, target: int) -> None:
        if self._caches is not None:
            with _running():
                self._caches.copy(source, target)

    def _free(self) -> None:
        self._network = self._caches = None
        self.resources.close()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()

    def _forward(self, lengths: dict[int, int], tokens: list[list[int]], outputs: int) -> NDArray[np.float32]:
        """Give equally many tokens to each of some slots with these lengths. Returns the last rows of each."""
        with _running():
            if self._caches is None:
                inputs: dict[str, Any] = {"use_cache": False}
                tokens = [self._held[slot] + new for slot, new in zip(lengths, tokens, strict=True)]
            else:
                inputs = {"use_cache": True, self._cache_argument: self._caches.of(lengths)}
                if self._caches.attends:
                    inputs |= self._layout(list(lengths.values()), len(tokens[0]))
            if "logits_to_keep" in self._takes:
                inputs["logits_to_keep"] = outputs
            logits = self._network(input_ids=torch.tensor(tokens, device=self._device), **inputs).logits
            rows = logits[:, -outputs:, : len(self.tokenizer)].flatten(0, 1)
            return np.ascontiguousarray(rows.to("cpu", torch.float32).numpy())

    def _layout(self, lengths: list[int], count: int) -> dict[str, torch.Tensor]:
        """Where `count` new tokens go in rows that are padded on the left to one length."""
        held = torch.tensor(lengths)[:, None]
        longest = max(lengths)
        layout = {"cache_position": longest + torch.arange(count), "position_ids": held + torch.arange(count)}
        if min(lengths) < longest:
            layout["attention_mask"] = (torch.arange(longest + count) >= longest - held).long()
        return {name: value.to(self._device) for name, value in layout.items() if name in self._takes}


@contextmanager
def _running() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise GenerationError("the GPU is out of memory; serve fewer slots or a smaller context") from error
