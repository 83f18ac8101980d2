"""Trained models as people download them. `python -m bench.models REPO [QUANTISATION]` prints the GGUF file's path."""

import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.source import llama_cpp_source
from tests.engines.tiny import quantize
from trimtab.folders import cache_folder

SMOL_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL_3 = "HuggingFaceTB/SmolLM3-3B"
_NEEDED = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]


def trained_model(repo, quantisation="Q4_K_M"):
    """Fetched, converted by llama.cpp's own converter and quantised, the first time."""
    target = cache_folder() / "trained" / f"{repo.partition('/')[2]}-{quantisation}.gguf"
    if not target.is_file():
        checkpoint = snapshot_download(repo, allow_patterns=_NEEDED, ignore_patterns=["*/*"])
        converter = llama_cpp_source() / "convert_hf_to_gguf.py"
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            halves = Path(scratch, "f16.gguf")
            convert = [converter, checkpoint, "--outtype", "f16", "--outfile", halves, "--model-name", repo]
            subprocess.run([sys.executable, *convert], check=True, stdout=sys.stderr)
            quantize(halves, Path(scratch, target.name), quantisation).rename(target)
    return target


if __name__ == "__main__":
    print(trained_model(*sys.argv[1:]))
