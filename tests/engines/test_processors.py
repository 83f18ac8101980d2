"""Every variant of the kernels, by GCC and by Clang, gives the installed engine's bits. Arm runs under QEMU.

`make test-processors` runs it, on x86 Linux with CMake, Ninja, clang, g++-aarch64-linux-gnu and qemu-user.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bench.source import PEERS
from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.families import FAMILIES, write_family
from tests.engines.groupings import SIZES, assert_batch_invariant, prefilled
from tests.engines.test_portability import SMOL_DIGEST, TEXT, digest
from trimtab.core.models import Runtime
from trimtab.local.engines.llamacpp.portability import SELF_TEST_DIGEST
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.protocol import Run

pytestmark = pytest.mark.processors

VARIANTS = {"x86_64": ("baseline", "avx2", "avx_vnni", "avx512"), "aarch64": ("baseline", "dotprod")}
NEEDS = {"avx2": "avx2", "avx_vnni": "avx_vnni", "avx512": "avx512_vnni"}  # As /proc/cpuinfo names them.
BUILDS = [f"{kind}-{compiler}-{name}" for kind in VARIANTS for compiler in ("gcc", "clang") for name in VARIANTS[kind]]
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "neoverse-n1"]
USUAL_KINDS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "Q4_0", "F16", "BF16")
OTHER_KINDS = ("F32", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "IQ4_NL", "IQ4_XS", "MXFP4_MOE")
MODELS = [(family, kind) for family in FAMILIES for kind in USUAL_KINDS]
MODELS += [("llama+experts", kind) for kind in OTHER_KINDS]


@cache
def built(machine, compiler, target):
    """The folder of a wheel's build."""
    folder, triple = PEERS / "processors" / f"{machine}-{compiler}", f"{machine}-linux-gnu"
    settings = {"BUILD_TYPE": "Release", "SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": machine}
    for language, gnu, clang in (("C", "gcc", "clang"), ("CXX", "g++", "clang++")):
        settings[f"{language}_COMPILER"] = f"{triple}-{gnu}" if compiler == "gcc" else clang
        settings[f"{language}_COMPILER_TARGET"] = triple
    switches = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    project = Path(__file__).with_name("bridge")
    subprocess.run(["cmake", "-G", "Ninja", "-S", project, "-B", folder, "-DGGML_OPENMP=OFF", *switches], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", target, "--parallel", "2"], check=True)
    return folder


class Bridge:
    """As much of an engine, and of its context, as the checks use."""

    slots = sequences = 3
    chunk = 128
    tokenizer = range(tiny.VOCAB)
    runtime = Runtime("bridge", repeatability="batch-invariant", rewinds=True)

    def __init__(self, process, vocab_size):
        self._process = process
        self._vocab_size = vocab_size
        self.self_test = int.from_bytes(process.stdout.read(8), "little")

    def evaluate(self, runs):
        outputs = [run.outputs for run in runs]
        words = ["evaluate", sum(len(run.tokens) for run in runs), sum(outputs)]
        for run in runs:
            for index, token in enumerate(run.tokens):
                words += [token, run.start + index, run.slot, int(index >= len(run.tokens) - run.outputs)]
        self._send(*words)
        rows = np.frombuffer(self._process.stdout.read(4 * sum(outputs) * self._vocab_size), np.float32)
        return np.split(rows.reshape(sum(outputs), self._vocab_size), np.cumsum(outputs[:-1], dtype=int))

    def truncate(self, slot, length):
        self._send("truncate", slot, length)
        return length

    def copy(self, source, target):
        if source != target:
            self.truncate(target, 0)
            self._send("copy", source, target)

    def _send(self, *words):
        self._process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
        self._process.stdin.flush()


@contextmanager
def bridged(build, path, vocab_size=tiny.VOCAB):
    machine, compiler, variant = build.split("-")
    if variant in NEEDS and NEEDS[variant] not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this processor lacks {variant}")
    programs = built(machine, "gcc", "bridge") / "bin"
    kernels = built(machine, compiler, f"ggml-cpu-{variant}") / "bin" / f"libggml-cpu-{variant}.so"
    command = [*(QEMU if machine == "aarch64" else ()), programs / "bridge", path, kernels, str(Bridge.slots)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Bridge(process, vocab_size)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return cache(lambda family, kind: write_family(tmp_path_factory.mktemp("family"), family, kind))


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_a_tiny_model_has_the_same_logits(written, opened, build, family, kind):
    engine = opened(written(family, kind))
    assert engine.runtime.repeatability == "portable"
    with bridged(build, written(family, kind)) as bridge:
        assert bridge.self_test == SELF_TEST_DIGEST
        rows = [bridge.evaluate([Run(0, start, TEXT[start:end], end - start)])[0] for start, end in ((0, 15), (15, 16))]
    np.testing.assert_array_equal(np.concatenate(rows), prefilled(engine, TEXT[:16]))


@pytest.mark.parametrize("build", BUILDS)
def test_the_default_model_has_its_stored_logits(build):
    with bridged(build, *gguf_for(SMOL), vocab_size=49_152) as bridge:
        assert digest(prefilled(bridge, TEXT[:12])) == SMOL_DIGEST


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("kind", ["Q4_K_M", "IQ3_S"])  # ggml's own kernels take the second.
def test_the_grouping_changes_nothing(written, build, kind):
    with bridged(build, written("llama", kind)) as bridge:
        assert_batch_invariant(bridge, seed=kind, length=70, passes=8, sizes=SIZES[:-3])


@pytest.mark.parametrize("processor", ["x86-64", "haswell"])
def test_the_sampler_compiled_for_another_processor_has_the_same_bits(tmp_path, processor):
    environment = os.environ | {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": "", "TRIMTAB_CACHE": str(tmp_path)}
    test = Path(__file__).parents[1] / "sampling" / "test_portable_bits.py"
    assert subprocess.run([sys.executable, "-m", "pytest", test], env=environment, check=False).returncode == 0
