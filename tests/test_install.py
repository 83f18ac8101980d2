"""Each way to install, outside the checkout. Most compile llama.cpp."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import SMOL
from tests.engines import tiny

pytestmark = pytest.mark.sweep
ROOT = Path(__file__).parent.parent
QUESTION = [SMOL, "What is the capital of France?", "--temperature", "0", "--max-tokens", "12"]
RUNTIME = f"import trimtab; r = trimtab.load({SMOL!r}, context=64, slots=2).runtime; print(r.build, r.repeatability)"


class Environment:
    """A virtual environment, whose programs run in its own folder."""

    def __init__(self, folder):
        self.folder = folder
        self.variables = os.environ | {"PIP_CONSTRAINT": str(ROOT / "constraints.txt")}
        self.variables.pop("PYTHONPATH", None)
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)

    def run(self, program, *arguments, under=(), **variables):
        command = [*under, self.folder / "env" / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.variables | variables, capture_output=True, text=True, check=False
        )

    def output(self, *command, **options):
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture(scope="module")
def wheel():
    subprocess.run(["make", "wheel"], cwd=ROOT, check=True)
    return max((ROOT / "dist").glob("*.whl"), key=os.path.getmtime)


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("wheel"))
    environment.variables["PATH"] = str(environment.folder / "env" / "bin")  # It has no compiler.
    environment.output("pip", "install", wheel)
    return environment


def test_the_wheel_has_its_licences_and_runs_a_model_without_pytorch(wheel, from_wheel):
    assert "manylinux" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        held = {name.removeprefix("trimtab_engine/") for name in archive.namelist()}
    assert {"licenses/llama.cpp/LICENSE", "licenses/llama-cpp-python/LICENSE.md", "lib/libtrimtab-mtmd.so"} <= held
    installed = {package["name"] for package in json.loads(from_wheel.output("pip", "list", "--format", "json"))}
    assert installed.isdisjoint({"torch", "llama_cpp_python"})
    assert "Paris" in from_wheel.output("trimtab", "run", *QUESTION)


def test_no_library_comes_from_the_working_directory_or_anothers_variables(from_wheel):
    planted = from_wheel.folder / "planted.c"
    planted.write_text("#include <stdlib.h>\n__attribute__((constructor)) void loaded(void) { exit(9); }\n")
    names = ["libggml-cpu-best.so", "libggml-cuda.so", "libggml.so", "libggml-base.so", "libllama.so"]
    for name in names:
        subprocess.run(["cc", "-shared", "-fPIC", planted, "-o", planted.with_name(name)], check=True)
    folder = str(from_wheel.folder)
    variables = {"LLAMA_CPP_LIB_PATH": folder, "LD_LIBRARY_PATH": folder, "GGML_BACKEND_PATH": f"{folder}/{names[1]}"}
    assert "portable" in from_wheel.output("python", "-c", RUNTIME, **variables)


def test_kernels_can_be_chosen_by_name(from_wheel):
    shown = from_wheel.output("python", "-c", RUNTIME, TRIMTAB_CPU="baseline")
    assert "baseline kernels" in shown
    assert "portable" in shown
    assert "must be one of baseline" in from_wheel.run("trimtab", "run", *QUESTION, TRIMTAB_CPU="avx3").stderr


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("processor", "kernels"), [("SandyBridge", "baseline"), ("Haswell", "avx2")])
def test_an_older_processor_gets_kernels_that_it_can_run(from_wheel, tmp_path, processor, kernels):
    code = (
        "import sys; from trimtab.local.engines import EngineOptions, open_engine; "
        "print(repr(open_engine(sys.argv[1], EngineOptions(context=64, threads=1)).runtime))"
    )
    model = f"{tiny.write_llama(tmp_path / 'wide', **tiny.WIDE)}:Q4_K_M"
    qemu = [shutil.which("qemu-x86_64"), "-cpu", processor]
    shown = from_wheel.output("python", "-c", code, model, under=qemu, TRIMTAB_CACHE=str(tmp_path))
    assert f"{kernels} kernels" in shown
    assert "portable" in shown
    refusal = from_wheel.run("python", "-c", code, model, under=qemu, TRIMTAB_CPU="avx512")
    assert "avx512 kernels do not load on this processor" in refusal.stderr


def test_a_git_url_gives_a_working_engine(tmp_path):
    environment = Environment(tmp_path)
    environment.output("pip", "install", f"git+file://localhost{ROOT}")  # An old pip refuses a URL without a host.
    assert "Paris" in environment.output("trimtab", "run", *QUESTION)


@pytest.mark.parametrize("variables", [{"TRIMTAB_NO_ENGINE": "1"}, {"CXX": "false"}], ids=["asked", "no-compiler"])
def test_without_the_engine_the_sampler_works_and_a_model_says_what_to_run(tmp_path, variables):
    environment = Environment(tmp_path)
    environment.output("pip", "install", f"git+file://localhost{ROOT}", **variables)
    code = "import numpy, trimtab; print(trimtab.Sampler(trimtab.Knobs(temperature=0), 2).sample(numpy.arange(2.0)))"
    assert environment.output("python", "-c", code) == "1\n"
    assert "trimtab build-engine" in environment.run("trimtab", "run", *QUESTION).stderr


def test_build_engine_adds_a_native_engine(tmp_path):
    environment = Environment(tmp_path)
    environment.output("pip", "install", f"git+file://localhost{ROOT}", TRIMTAB_NO_ENGINE="1")
    environment.output("trimtab", "build-engine")
    assert "native kernels" in environment.output("python", "-c", RUNTIME)
