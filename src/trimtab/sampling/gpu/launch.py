"""Queueing the kernels. Nothing here waits for the GPU."""

from __future__ import annotations

import torch
import triton

from trimtab.sampling.gpu.draw import draw_rows
from trimtab.sampling.gpu.edits import edit_rows
from trimtab.sampling.noise import GROUP

WARPS = 16
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False}  # Unfused, a penalty is rounded as it is on the host.
EDIT_SHAPE = {"threads": 32 * WARPS}
DRAW_SHAPE = {"threads": 32 * WARPS, "scan_tile": 32, "stages": 3, "tile": 16}  # Tiles are counted in groups.
_ROWS_AT_ONCE = 256  # Bounds the scratch memory, which is up to 8 bytes a logit.


def draw(logits: torch.Tensor, jobs: torch.Tensor, *, edits: bool) -> torch.Tensor:
    """Each row's token, `SKIPPED` or `FAILED`. `edits` says whether any job has a mask, a bias or a penalty.

    The logits, which are left as they are, must be on the current device.
    """
    rows, vocab_size = logits.shape
    if rows > _ROWS_AT_ONCE:
        parts = zip(torch.split(logits, _ROWS_AT_ONCE), torch.split(jobs, _ROWS_AT_ONCE), strict=True)
        return torch.cat([draw(*part, edits=edits) for part in parts])
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    groups = max(triton.next_power_of_2(triton.cdiv(vocab_size, GROUP)), DRAW_SHAPE["scan_tile"])
    width = 2 * groups + vocab_size
    scratch = torch.empty((rows, width), dtype=torch.int32, device=logits.device)
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    if edits:
        edited = torch.empty((rows, vocab_size), dtype=torch.float32, device=logits.device)
        arguments = (logits, logits.stride(0), vocab_size, jobs, edited, scratch, width)
        edit_rows[(rows,)](*arguments, **EDIT_SHAPE, **OPTIONS)
        logits = edited
    arguments = (logits, logits.stride(0), vocab_size, jobs, tokens, scratch, width)
    draw_rows[(rows,)](*arguments, groups, **DRAW_SHAPE, **OPTIONS)
    return tokens
