"""Any causal model that transformers can load, on a CPU or a GPU."""
