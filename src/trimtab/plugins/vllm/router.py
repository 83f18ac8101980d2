"""Who draws each of vLLM's requests: the GPU, the host, or vLLM itself."""

from __future__ import annotations

import logging
import random
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from trimtab.errors import TrimtabError
from trimtab.knobs import Knobs
from trimtab.knobs.names import ANSWER, REASONING
from trimtab.plugins.vllm import admission
from trimtab.plugins.vllm.host import HostSlots
from trimtab.plugins.vllm.model import HostedModel
from trimtab.sampling import gpu

if TYPE_CHECKING:
    from trimtab.plugins.vllm.device import DeviceSlots

_log = logging.getLogger("vllm.trimtab")


class SlotRouter:
    """`states` is vLLM's `LogitsProcRequestState`. Every rank of one engine must be given the same `engine_name`."""

    def __init__(self, model: HostedModel, states: Any, engine_name: str) -> None:
        self._model = model
        self._states = states
        self._seeds = random.Random(engine_name)  # Ranks add the same requests in the same order.
        self._host = HostSlots(model, states)
        self._device: DeviceSlots | None = None
        self._moving: set[int] = set()  # Slots that go to the GPU once the host has found their stage.
        if gpu.works_on(states.device):
            from trimtab.plugins.vllm.device import DeviceSlots

            self._device = DeviceSlots(model, states)
            self._compile(self._device)

    def add(self, slot: int, params: Any) -> bool:
        """Returns whether the request has knobs."""
        self._host.clear(slot)
        self._moving.discard(slot)
        if self._device:
            self._device.clear(slot)
        if not admission.is_addressed(params):
            return False
        try:
            knobs, choice = admission.admitted(params, self._model)
        except (TrimtabError, KeyError) as error:  # It would stop the whole engine.
            _log.error("A request that no front end checked is ended: %s", error)
            knobs = Knobs(allowed_tokens=[self._model.end_token])
            choice = 0
        if knobs.seed is None:
            knobs = knobs.replace(seed=self._seeds.getrandbits(53))
        self._host.requests[slot] = knobs, choice
        if self._device and self._model.stages:
            self._moving.add(slot)
        elif self._device:
            self._move(slot, [ANSWER])
        return True

    def apply(self, logits: torch.Tensor, ctx: Any) -> None:
        slots = ctx.idx_mapping_np.tolist()
        if self._device and (programs := [each for slot in slots for each in self._device.programs.get(slot, ())]):
            self._device.apply(logits, ctx, edits=any(program.has_edits for program in programs))
        past_prefill = ctx.seq_lens_upper_bound_np[: len(slots)] >= self._states.prefill_len.np[slots]
        if self._host.requests.keys().isdisjoint(ctx.idx_mapping_np[past_prefill].tolist()):
            return
        self._host.apply(logits, ctx)
        for slot in self._moving & self._host.sequences.keys():
            self._moving.remove(slot)
            self._move(slot, [REASONING, ANSWER] if self._host.sequences[slot].stage == REASONING else [ANSWER])

    def _move(self, slot: int, stages: list[str]) -> None:
        """From the host to the GPU, if that has all the steps."""
        from trimtab.sampling.gpu.program import runs_on_gpu

        assert self._device is not None
        knobs, choice = self._host.requests[slot]
        samplers = [self._model.sampler(knobs, stage, choice) for stage in stages]
        if all(map(runs_on_gpu, samplers)):
            self._device.fill(slot, samplers)
            self._host.clear(slot)

    def _compile(self, device: DeviceSlots) -> None:
        """With a row of an empty slot, so that no request waits for the compiler."""
        zero = torch.zeros(1, dtype=torch.int64, device=self._states.device)
        ctx = SimpleNamespace(expanded_idx_mapping=zero, pos=zero, expanded_local_pos=zero.int(), input_ids=zero)
        device.apply(torch.zeros((1, self._model.vocab_size), device=zero.device), ctx, edits=True)
