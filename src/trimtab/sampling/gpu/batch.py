"""Drawing for samplers whose histories are on the host, from logits that are on a device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.errors import SamplingError
from trimtab.sampling.gpu import launch, layout
from trimtab.sampling.gpu.program import DeviceProgram, runs_on_gpu
from trimtab.sampling.sampler import Sampler

_READABLE = (torch.float32, torch.float16, torch.bfloat16)
_PROGRAMS: WeakKeyDictionary[Sampler, DeviceProgram | None] = WeakKeyDictionary()


def draw(samplers: Sequence[Sampler], logits: torch.Tensor) -> NDArray[np.int32]:
    """Each row's token, not yet recorded. It is negative where the host must draw, or find out what is wrong."""
    jobs = Jobs(samplers, logits.device)
    if logits.dtype not in _READABLE or not any(jobs.programs):
        return np.full(len(samplers), layout.SKIPPED.value, np.int32)
    with torch.cuda.device(logits.get_device()):
        tokens: NDArray[np.int32] = launch.draw(logits, jobs.words, edits=jobs.has_edits).cpu().numpy()
    return tokens


def _program_of(sampler: Sampler, device: torch.device) -> DeviceProgram | None:
    try:
        program = _PROGRAMS[sampler]
        if program is None or program.device == device:
            return program
    except KeyError:
        pass
    program = _PROGRAMS[sampler] = DeviceProgram(sampler, device) if runs_on_gpu(sampler) else None
    return program


class Jobs:
    """The next draw of each sampler, on the device, with the histories and grammar masks that the draws read."""

    def __init__(self, samplers: Sequence[Sampler], device: torch.device) -> None:
        self.programs = programs = [_program_of(sampler, device) for sampler in samplers]
        words = np.zeros((len(samplers), layout.JOB_WORDS.value), np.int64)
        words[:, layout.PROGRAM.value] = [program.address if program else 0 for program in programs]
        words[:, layout.PROMPT_LENGTH.value] = [sampler._state.prompt_length for sampler in samplers]
        words[:, layout.LENGTH.value] = [sampler._state.length for sampler in samplers]

        edited = [(row, program) for row, program in enumerate(programs) if program and program.has_edits]
        arrays: dict[tuple[int, int], NDArray[Any]] = {}  # By the word that is to hold the address.
        for row, program in edited:
            sampler = samplers[row]
            if program.reads_history:
                arrays[row, layout.HISTORY.value] = sampler._state.history()
            if sampler._constraint:
                try:
                    sampler._constraint.refresh()
                except SamplingError:
                    words[row, layout.PROGRAM.value] = 0
                arrays[row, layout.GRAMMAR.value] = sampler._constraint.bits.view(np.int32)
        if arrays:
            self._arrays = torch.from_numpy(np.concatenate(list(arrays.values()))).to(device)
            address = self._arrays.data_ptr()
            for word, array in arrays.items():
                words[word] = address
                address += array.nbytes
        self.has_edits = bool(edited)
        self.words = torch.from_numpy(words).to(device)
