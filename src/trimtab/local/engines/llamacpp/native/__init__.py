"""Trimtab's edits to llama.cpp, as its build takes them."""

import hashlib
from pathlib import Path

STOCK = "stock"  # In place of a digest: no edits.
_FOLDER = Path(__file__).parent


def digest() -> str:
    """Names this version of the edits."""
    sources = [path.read_text("utf-8") for path in (_FOLDER / "edits.cmake", *sorted(_FOLDER.glob("*.h")))]
    return hashlib.sha256("".join(sources).encode()).hexdigest()[:8]


def cmake_arguments(edits: str) -> list[str]:
    return [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_FOLDER / 'edits.cmake'}", f"-DTRIMTAB_EDITS={edits}"]
