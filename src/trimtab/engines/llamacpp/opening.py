"""Choosing the fastest setting of llama.cpp that is repeatable with this library, these weights and this processor.

Probes decide, and never the clock: each setting has its own last bits, and a seed's text must outlive a restart.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from trimtab.engines.llamacpp import library
from trimtab.engines.llamacpp.engine import LlamaCppEngine
from trimtab.engines.llamacpp.sources import gguf_for
from trimtab.engines.llamacpp.stock import StockEngine
from trimtab.engines.llamacpp.weights import wants_gpu
from trimtab.engines.protocol import EngineOptions

_log = logging.getLogger(__name__)


def open_llamacpp(model: str, options: EngineOptions, meanwhile: Callable[[], object]) -> LlamaCppEngine:
    on_gpu = wants_gpu(options.device)
    files = gguf_for(model, options.dtype)
    if on_gpu or not options.repeatable:  # A GPU's kernels change with the batch regardless.
        return LlamaCppEngine(files, options, meanwhile, repack=True, probe=False)
    if library.is_edited():
        for repack in (True, False):  # Some processors repack for kernels that the edits do not reach, such as AMX.
            engine = LlamaCppEngine(files, options, meanwhile, repack=repack, probe=True)
            if engine.repeatable:
                return engine
            engine.close()
            _log.info("This model is not batch-invariant on this processor with repack=%s; loading it again.", repack)
    return StockEngine(files, options, meanwhile)
