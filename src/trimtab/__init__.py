"""Trimtab: everything between an LLM request and its next token."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimtab.errors import (
    BatchSamplingError,
    GenerationError,
    KnobError,
    ModelError,
    RequestError,
    SamplingError,
    TrimtabError,
    TrimtabWarning,
    UnavailableError,
)
from trimtab.knobs import Knobs, register_step
from trimtab.version import VERSION

if TYPE_CHECKING:
    from trimtab.apis.translate import translate
    from trimtab.cli.audit.auditing import audit
    from trimtab.cli.probe.run import probe
    from trimtab.core.events import Result
    from trimtab.local.aio import AsyncStream
    from trimtab.local.embedder import Embedder, load_embedder
    from trimtab.local.loading import load
    from trimtab.local.model import Model
    from trimtab.local.reranker import Reranker, load_reranker
    from trimtab.local.stream import Stream
    from trimtab.sampling.batch import sample_batch
    from trimtab.sampling.sampler import Sampler
    from trimtab.text.tokenizer import Tokenizer

__version__ = VERSION
__all__ = [
    "AsyncStream",
    "BatchSamplingError",
    "Embedder",
    "GenerationError",
    "KnobError",
    "Knobs",
    "Model",
    "ModelError",
    "RequestError",
    "Reranker",
    "Result",
    "Sampler",
    "SamplingError",
    "Stream",
    "Tokenizer",
    "TrimtabError",
    "TrimtabWarning",
    "UnavailableError",
    "audit",
    "load",
    "load_embedder",
    "load_reranker",
    "probe",
    "register_step",
    "sample_batch",
    "translate",
]

# Loaded on first use, so that `import trimtab` brings no JIT and no engine.
_LAZY = {
    "Model": "local.model",
    "load": "local.loading",
    "audit": "cli.audit.auditing",
    "Embedder": "local.embedder",
    "load_embedder": "local.embedder",
    "Reranker": "local.reranker",
    "load_reranker": "local.reranker",
    "AsyncStream": "local.aio",
    "Result": "core.events",
    "Stream": "local.stream",
    "Sampler": "sampling.sampler",
    "sample_batch": "sampling.batch",
    "Tokenizer": "text.tokenizer",
    "translate": "apis.translate",
    "probe": "cli.probe.run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"trimtab.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
