"""The requests whose tokens are drawn on the GPU. The host queues three or four kernels, and waits for none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from trimtab.plugins.vllm import kernels
from trimtab.plugins.vllm.model import HostedModel
from trimtab.sampling.gpu import launch, layout
from trimtab.sampling.gpu.program import DeviceProgram, uploaded
from trimtab.sampling.sampler import Sampler


class DeviceSlots:
    def __init__(self, model: HostedModel, states: Any) -> None:
        self._model = model
        self._states = states
        self.programs: dict[int, list[DeviceProgram]] = {}  # By slot, for the stages that are still to come.
        self._table = torch.zeros((states.max_num_reqs, kernels.SLOT_WORDS.value), dtype=torch.int64).to(states.device)

    def fill(self, slot: int, samplers: Sequence[Sampler]) -> None:
        """`samplers` are the reasoning's, unless that is over, and then the answer's. Only their knobs are read."""
        programs = self.programs[slot] = [DeviceProgram(sampler, self._table.device) for sampler in samplers]
        words = torch.zeros(kernels.SLOT_WORDS.value, dtype=torch.int64)
        words[kernels.ANSWER_PROGRAM.value] = programs[-1].address
        words[kernels.REASONING_PROGRAM.value] = programs[0].address if len(programs) > 1 else 0
        words[kernels.PROMPT_LENGTH.value] = int(self._states.prompt_len.np[slot])
        self._table[slot] = uploaded(words, self._table.device)

    def clear(self, slot: int) -> None:
        if self.programs.pop(slot, None):
            self._table[slot].zero_()

    def apply(self, logits: torch.Tensor, ctx: Any, *, edits: bool) -> None:
        rows, vocab_size = logits.shape
        history = self._states.all_token_ids.gpu
        inputs = ctx.input_ids.to(torch.int32).contiguous()
        closing = self._model.markers[1] if self._model.markers else -1
        jobs = torch.empty((rows, layout.JOB_WORDS.value), dtype=torch.int64, device=logits.device)
        batch = (ctx.expanded_idx_mapping, ctx.pos, ctx.expanded_local_pos, inputs)
        kernels.write_jobs[(rows,)](jobs, self._table, history, history.stride(0), *batch, closing, **launch.OPTIONS)
        if self._model.spare_token is not None:
            logits[:, self._model.spare_token].masked_fill_(jobs[:, layout.PROGRAM.value] != 0, -torch.inf)
        tokens = launch.draw(logits, jobs, edits=edits)
        grid = (rows, -(-vocab_size // kernels.BLOCK.value))
        failure = self._model.failure_token
        kernels.keep_only[grid](logits, logits.stride(0), vocab_size, tokens, failure, **launch.OPTIONS)
