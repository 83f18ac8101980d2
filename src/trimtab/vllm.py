"""Trimtab's sampler inside vLLM: `vllm serve MODEL --logits-processors trimtab.vllm:KnobsProcessor`."""

from trimtab.plugins.vllm.processor import KnobsProcessor

__all__ = ["KnobsProcessor"]
