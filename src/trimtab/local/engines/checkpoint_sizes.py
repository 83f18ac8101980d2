"""How much memory a checkpoint takes to import or to run, from the headers of its files."""

from __future__ import annotations

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import weight_paths

TORCH_BYTES = 512 * 2**20  # PyTorch and transformers themselves.
_PER_IMPORTED_VALUE = 16  # As stored, as float32, and in the arrays that quantising makes on its way.


def import_bytes(folder: Path) -> int:
    """An import holds one tensor at a time."""
    return TORCH_BYTES + _PER_IMPORTED_VALUE * max(tensor_sizes(folder), default=0)


def tensor_sizes(folder: Path) -> list[int]:
    """How many values each has. A pickled file has no header, so it counts as one tensor of 16-bit values."""
    sizes = []
    for path in weight_paths(folder):
        try:
            if path.suffix == ".safetensors":
                with safe_open(path, "numpy") as file:
                    sizes += [math.prod(file.get_slice(name).get_shape()) for name in file.offset_keys()]
            else:
                sizes.append(path.stat().st_size // 2)
        except SafetensorError as error:
            raise ModelError(f"cannot load the model: {path} is damaged ({error}). Fetch it again.") from None
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error}") from None
    return sizes
