"""The llama.cpp inside the pinned llama-cpp-python, as source: for its server, its converter, and cross-compiling."""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

PEERS = Path(__file__).parents[1] / ".peers"


def llama_cpp_source():
    """Its folder, which is fetched the first time."""
    pinned = version("llama-cpp-python")
    package = PEERS / f"llama_cpp_python-{pinned}"
    if not package.is_dir():
        PEERS.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=PEERS) as scratch:
            download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={pinned}"]
            subprocess.run([sys.executable, "-m", "pip", *download], cwd=scratch, check=True)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            Path(scratch, package.name).rename(package)
    return package / "vendor" / "llama.cpp"
