"""Quantising a GGUF file of floats, with llama.cpp's own recipes."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path

from trimtab.errors import ModelError
from trimtab.local.engines.llamacpp import library
from trimtab.local.engines.llamacpp.library import llama

# The smaller kinds need an importance matrix.
QUANTISATIONS = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"),
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ3_S", "IQ3_M", "IQ4_XS", "IQ4_NL", "MXFP4_MOE"),
)


def quantize(source: Path, target: Path, kind: str) -> None:
    library.start()
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    statuses = []

    def run() -> None:
        statuses.append(llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)))

    library.forget_errors()
    working = threading.Thread(target=run, daemon=True)  # Inside llama.cpp, the caller's would not see a Ctrl-C.
    working.start()
    working.join()
    if statuses != [0]:
        raise ModelError(f"llama.cpp cannot quantise this model to {kind}: {library.last_error()}")
