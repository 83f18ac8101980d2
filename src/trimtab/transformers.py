"""Trimtab's sampler inside transformers' `generate`."""

from trimtab.plugins.transformers import KnobsProcessor

__all__ = ["KnobsProcessor"]
