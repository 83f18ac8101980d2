"""The plug-in for vLLM. `apis/vllm/wire.py` has what its clients must know."""
