import ast
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import pytest

import trimtab

ENGINES_AND_JIT = {"numba", "torch", "trimtab_engine", "llguidance"}
HEAVY = {*ENGINES_AND_JIT, "numpy", "starlette", "uvicorn", "aiohttp", "huggingface_hub"}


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
        "Reranker",
        "Result",
        "Sampler",
        "Stream",
        "Tokenizer",
        "TrimtabWarning",
    }
    functions = {
        "audit",
        "load",
        "load_embedder",
        "load_reranker",
        "probe",
        "register_step",
        "sample_batch",
        "translate",
    }
    assert set(trimtab.__all__) == {f"{kind}Error" for kind in errors} | classes | functions
    assert all(getattr(trimtab, name).__name__ == name for name in trimtab.__all__)


def test_the_version_is_the_distributions():
    assert trimtab.__version__ == version("trimtab")


@pytest.mark.parametrize("module", ["trimtab", "trimtab.cli", "trimtab.local.loading"])
def test_importing_loads_no_engine_web_framework_or_jit(module):
    assert modules_of(module).isdisjoint(HEAVY)


def test_a_gateway_loads_no_engine_or_jit():
    loaded = modules_of("trimtab.server.gateway, trimtab.server.run")
    assert loaded.isdisjoint(ENGINES_AND_JIT)


def test_no_two_classes_share_a_name():
    """But for the processors, which go by one public name in transformers and in vLLM."""
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in Path(trimtab.__file__).parent.rglob("*.py"))
    names = Counter(
        node.name.lstrip("_") for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == ["KnobsProcessor"]
