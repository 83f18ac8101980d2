import subprocess
import sys
from importlib.metadata import version

import pytest

import trimtab

HEAVY = {"numpy", "numba", "torch", "llama_cpp", "llguidance", "starlette", "uvicorn", "aiohttp", "huggingface_hub"}


def test_the_public_names_are_these_and_all_exist():
    errors = {"BatchSampling", "Generation", "Knob", "Model", "Request", "Sampling", "Trimtab", "Unavailable"}
    classes = {"Knobs", "Model", "Result", "Sampler", "Stream", "Tokenizer", "TrimtabWarning"}
    functions = {"load", "register_step", "sample_batch", "translate"}
    assert set(trimtab.__all__) == {f"{kind}Error" for kind in errors} | classes | functions
    assert all(getattr(trimtab, name).__name__ == name for name in trimtab.__all__)


def test_the_version_is_the_distributions():
    assert trimtab.__version__ == version("trimtab")


@pytest.mark.parametrize("module", ["trimtab", "trimtab.cli"])
def test_importing_loads_no_engine_web_framework_or_jit(module):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert HEAVY.isdisjoint(loaded.split())
