"""The sampler inside other programs' loops: vLLM's, and transformers' `generate`."""
