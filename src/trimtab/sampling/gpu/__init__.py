"""The sampler's common steps in Triton, for logits that are on a GPU. Its modules import PyTorch and Triton."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

from trimtab.errors import TrimtabWarning

if TYPE_CHECKING:
    import torch

SWITCH = "TRIMTAB_GPU_SAMPLING"
_OLDEST_ARCHITECTURE = (8, 0)  # Ampere


@cache
def works_on(device: torch.device) -> bool:
    """Whether the kernels run on a device. Where they do not, its logits are copied to the host."""
    if os.environ.get(SWITCH) != "1" or device.type != "cuda" or find_spec("triton") is None:
        return False
    import torch
    import triton

    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_ARCHITECTURE:
        return False
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # Triton builds its driver on first use, with a C compiler and Python's headers.
        warnings.warn(f"sampling on the host, since Triton cannot start: {error}", TrimtabWarning, stacklevel=2)
        return False
    return True
