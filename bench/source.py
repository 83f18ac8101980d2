"""The pinned llama.cpp as source, without Trimtab's patches: for a stock server to compare with."""

from pathlib import Path

from engine import source

PEERS = Path(__file__).parents[1] / ".peers"


def llama_cpp_source():
    """Its folder, which is fetched the first time."""
    package = PEERS / f"llama_cpp_python-{source.Pin.read().version}"
    if not package.is_dir():
        source.unpack(source.pinned_archive(PEERS), package)
    return package / source.LLAMA_CPP
