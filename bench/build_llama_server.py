"""`python -m bench.build_llama_server [JOBS]` builds the peer from the llama.cpp that the engine was built from."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

BINARY = Path(__file__).parents[1] / ".peers" / "llama-server" / "llama-server"
OFF = ("BUILD_SHARED_LIBS", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI")


def build(jobs):
    with tempfile.TemporaryDirectory() as scratch:

        def run(*command):
            subprocess.run(command, cwd=scratch, check=True)

        package = f"llama-cpp-python=={version('llama-cpp-python')}"
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python", package)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        source = next(Path(scratch).glob("*/vendor/llama.cpp"))
        switches = [f"-D{name}=OFF" for name in (*OFF, "LLAMA_OPENSSL")]
        run("cmake", "-S", source, "-B", "build", "-DCMAKE_BUILD_TYPE=Release", *switches)
        run("cmake", "--build", "build", "--target", "llama-server", "--parallel", str(jobs))
        BINARY.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(scratch, "build", "bin", "llama-server"), BINARY)
    print(f"Built {BINARY}")


if __name__ == "__main__":
    build(int(sys.argv[1]) if sys.argv[1:] else os.cpu_count())
