"""The patches on other processors than this one: Arm under QEMU, and x86 with fewer instructions.

`make test-processors` runs it, on x86 Linux with CMake, Ninja, g++-aarch64-linux-gnu and qemu-user.
"""

import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bench.source import PEERS
from engine import source
from tests.engines import tiny
from tests.engines.groupings import SIZES, assert_batch_invariant, prefilled
from trimtab.core.models import Runtime
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.probes import ignores_grouping

pytestmark = pytest.mark.processors

ARM = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64"}
ARM |= {"C_COMPILER": "aarch64-linux-gnu-gcc", "CXX_COMPILER": "aarch64-linux-gnu-g++"}
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", "max,sve256=on"]
PROCESSORS = {
    "arm-dotprod": "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16",  # Apple M1, Graviton 2, Raspberry Pi 5.
    "arm-i8mm": "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16+i8mm",  # Apple M2 and later.
    "arm-sve": "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16+i8mm+sve",  # Graviton 3.
    "x86-avx2": "-DGGML_AVX512=OFF",
    "x86-avx512": "-DGGML_AVX512=ON",  # Without VNNI, like Skylake.
}


@cache
def built(processor):
    """The command that starts the bridge. Processors of one family share a folder, and so most of the compile."""
    family = processor.partition("-")[0]
    root = PEERS / "processors"
    patched, folder = source.prepare(root) / source.LLAMA_CPP, root / family
    switches = [PROCESSORS[processor], f"-DLLAMA_SOURCE={patched}", "-DGGML_NATIVE=OFF", "-DCMAKE_BUILD_TYPE=Release"]
    switches += [f"-DGGML_{name}=ON" for name in ("LLAMAFILE", "AVX", "AVX2", "FMA", "F16C", "BMI2")]
    switches += [f"-DCMAKE_{name}={value}" for name, value in ARM.items() if family == "arm"]
    project = Path(__file__).with_name("bridge")
    subprocess.run(["cmake", "-G", "Ninja", "-S", project, "-B", folder, "-DCMAKE_CXX_FLAGS=-w", *switches], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "bridge", "--parallel", "2"], check=True)
    return [*(QEMU if family == "arm" else ()), folder / "bridge"]


class Bridge:
    """As much of an engine, and of its context, as the checks use."""

    slots = sequences = 3
    chunk = 128
    tokenizer = range(tiny.VOCAB)
    runtime = Runtime("bridge", repeatability="batch-invariant", rewinds=True)

    def __init__(self, process):
        self._process = process

    def evaluate(self, runs):
        outputs = [run.outputs for run in runs]
        words = ["evaluate", sum(len(run.tokens) for run in runs), sum(outputs)]
        for run in runs:
            for index, token in enumerate(run.tokens):
                words += [token, run.start + index, run.slot, int(index >= len(run.tokens) - run.outputs)]
        self._send(*words)
        rows = np.frombuffer(self._process.stdout.read(4 * sum(outputs) * tiny.VOCAB), np.float32)
        return np.split(rows.reshape(sum(outputs), tiny.VOCAB), np.cumsum(outputs[:-1], dtype=int))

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
def bridged(processor, path, repack):
    command = [*built(processor), path, str(int(repack)), str(Bridge.slots)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Bridge(process)


@pytest.mark.parametrize("kind", [*tiny.QUANTISATIONS, "F32", "F16", "BF16", "experts"])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_repacked_weights_are_batch_invariant_and_right(tmp_path, import_cache, opened, processor, kind):
    if kind == "experts":
        path = tiny.quantize(tiny.write_gguf(tmp_path, "llama"), tmp_path / "model.gguf", "Q4_K_M")
    else:
        [source] = gguf_for(str(tiny.write_llama(tmp_path / "wide", **tiny.WIDE)), "float32")
        path = source if kind == "F32" else tiny.quantize(source, tmp_path / "model.gguf", kind)
    with bridged(processor, path, repack=True) as bridge:
        assert ignores_grouping(bridge, tiny.VOCAB)
        assert_batch_invariant(bridge, seed=kind, length=40, passes=14, sizes=SIZES[:-3])
        expected = prefilled(opened(path), tiny.tokens(4))
        np.testing.assert_allclose(prefilled(bridge, tiny.tokens(4)), expected, atol=0.05 * abs(expected).max())
