"""Trimtab's edits to llama.cpp, as its build takes them."""

import hashlib
from pathlib import Path

STOCK = "stock"  # In place of a digest: no edits.
_FOLDER = Path(__file__).parent


def digest() -> str:
    """Names this version of the edits."""
    sources = [(_FOLDER / name).read_text("utf-8") for name in ("edits.cmake", "attention.h")]
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:8]


def cmake_arguments(edits: str) -> list[str]:
    return [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_FOLDER / 'edits.cmake'}", f"-DTRIMTAB_EDITS={edits}"]
