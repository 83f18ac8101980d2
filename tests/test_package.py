import subprocess
import sys
from importlib.metadata import version

import pytest

import trimtab

HEAVY = {"numpy", "numba", "torch", "llama_cpp", "llguidance", "starlette", "uvicorn", "aiohttp", "huggingface_hub"}


def modules_of(imported):
    script = f"import sys, {imported}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_public_names_are_these_and_all_exist():
    errors = {"BatchSampling", "Generation", "Knob", "Model", "Request", "Sampling", "Trimtab", "Unavailable"}
    classes = {
        "AsyncStream",
        "Embedder",
        "Knobs",
        "Model",
        "Result",
        "Sampler",
        "Stream",
        "Tokenizer",
        "TrimtabWarning",
    }
    functions = {"load", "load_embedder", "register_step", "sample_batch", "translate"}
    assert set(trimtab.__all__) == {f"{kind}Error" for kind in errors} | classes | functions
    assert all(getattr(trimtab, name).__name__ == name for name in trimtab.__all__)


def test_the_version_is_the_distributions():
    assert trimtab.__version__ == version("trimtab")


@pytest.mark.parametrize("module", ["trimtab", "trimtab.cli", "trimtab.loading"])
def test_importing_loads_no_engine_web_framework_or_jit(module):
    assert modules_of(module).isdisjoint(HEAVY)


def test_a_gateway_loads_no_engine_or_jit():
    loaded = modules_of("trimtab.backends.gateway, trimtab.server.run")
    assert loaded.isdisjoint({"numba", "torch", "llama_cpp", "llguidance"})
