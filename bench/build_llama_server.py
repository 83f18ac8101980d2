"""`python -m bench.build_llama_server [JOBS]` builds a stock llama-server from the engine's own source."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.source import PEERS, llama_cpp_source

BINARY = PEERS / "llama-server" / "llama-server"
OFF = ("BUILD_SHARED_LIBS", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI")


def build(jobs):
    with tempfile.TemporaryDirectory() as folder:
        switches = [f"-D{name}=OFF" for name in (*OFF, "LLAMA_OPENSSL")]
        configure = ["-S", llama_cpp_source(), "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *switches]
        configure += shlex.split(os.environ.get("CMAKE_ARGS", ""))
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", folder, "--target", "llama-server", "--parallel", str(jobs)], check=True)
        BINARY.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(folder, "bin", "llama-server"), BINARY)
    print(f"Built {BINARY}")


if __name__ == "__main__":
    build(int(sys.argv[1]) if sys.argv[1:] else os.cpu_count())
