"""A local model's part of a fingerprint: its weights, its engine, and the hardware unless it is portable."""

from __future__ import annotations

import hashlib
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trimtab.core.fingerprint import digest
from trimtab.core.models import ModelInfo, Runtime
from trimtab.local.engines.contents import hash_of
from trimtab.version import VERSION

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def engine_setup(info: ModelInfo, runtime: Runtime, context: int) -> dict[str, Any]:
    """The parts that every local model has."""
    setup = {
        "weights": _weights_digest(info.files),
        "quantization": runtime.quantization,
        "engine": f"{runtime.engine} {runtime.build}".strip(),
        "trimtab": VERSION,
        "processor": _processor_kind(),
        "device": runtime.device.partition(":")[0],
        "context": context,
    }
    if runtime.cards:
        setup |= {"gpu": " + ".join(runtime.cards), "cpu_layers": runtime.cpu_layers}
    if runtime.repeatability == "portable":
        del setup["processor"]
        setup["engine"] = f"{runtime.engine} {runtime.build.partition(',')[0]}"  # Without the kernels in use.
    return setup


def _weights_digest(files: Sequence[Path]) -> str:
    """The first half is all that older recordings hold of the weights, and the second covers every byte."""
    return f"{_digest_of_samples(files)}-{digest(list(map(hash_of, files)))}"


def _digest_of_samples(files: Sequence[Path]) -> str:
    hashed = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        hashed.update(str(size).encode())
        with path.open("rb", buffering=0) as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                hashed.update(file.read(_SAMPLE_BYTES))
    return hashed.hexdigest()[:12]


def _processor_kind() -> str:
    """Such as "x86_64 znver4". Its vector instructions decide the order in which floats are added."""
    from llvmlite.binding import get_host_cpu_name

    return f"{platform.machine()} {get_host_cpu_name()}"
