"""Trained models as people download them. `python -m bench.models REPO [QUANTISATION]` prints the GGUF file's path."""

import sys

from trimtab.local.engines.llamacpp.sources import gguf_for

SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL_3 = "HuggingFaceTB/SmolLM3-3B"


def trained_model(repo, quantisation="Q4_K_M"):
    """Fetched, converted and quantised, the first time."""
    [path] = gguf_for(f"{repo}:{quantisation}")
    return path


if __name__ == "__main__":
    print(trained_model(*sys.argv[1:]))
