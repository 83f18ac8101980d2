"""Trimtab's sampler inside vLLM: `vllm serve MODEL --logits-processors trimtab.vllm:KnobsProcessor`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trimtab.vllm.processor import KnobsProcessor

__all__ = ["KnobsProcessor"]


def __getattr__(name: str) -> Any:
    """Loaded on first use, since a gateway reads `wire` and has no vLLM."""
    if name != "KnobsProcessor":
        raise AttributeError(f"module 'trimtab.vllm' has no attribute {name!r}")
    from trimtab.vllm.processor import KnobsProcessor

    return KnobsProcessor
