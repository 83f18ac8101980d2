"""Choosing the fastest setting of llama.cpp that is repeatable with this library, these weights and this processor.

Probes decide, and never the clock: each setting has its own last bits, and a seed's text must outlive a restart.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from trimtab.local.engines.llamacpp.engine import LlamaCppEngine
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.llamacpp.weights import wants_gpu
from trimtab.local.engines.protocol import EngineOptions

_log = logging.getLogger(__name__)


def open_llamacpp(model: str, options: EngineOptions, meanwhile: Callable[[], object]) -> LlamaCppEngine:
    wants_gpu(options.device)  # A GPU that is not there is refused before a download.
    files = gguf_for(model, options.dtype)
    engine = LlamaCppEngine(files, options, meanwhile, repack=True)
    if options.repeatable and engine.has_edited_kernels and engine.runtime.repeatability != "batch-invariant":
        # Some processors repack for kernels that the edits do not reach, such as AMX.
        engine.close()
        _log.info("This model is not batch-invariant on this processor with repacked weights; loading it again.")
        return LlamaCppEngine(files, options, meanwhile, repack=False)
    return engine
