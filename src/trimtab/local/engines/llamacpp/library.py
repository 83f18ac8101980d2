"""Which build of llama.cpp is loaded. `python -m` on this module prints its edits, or "stock"."""

from __future__ import annotations

import re
from functools import cache

from trimtab.local.engines.llamacpp.native import STOCK
from trimtab.local.engines.llamacpp.weights import llama


@cache
def _features() -> dict[str, str]:
    return dict(re.findall(r"(\w+) = (\S+) \|", llama.llama_print_system_info().decode()))


def edits() -> str:
    """The digest of the files in native/ that the library was built with, or `STOCK`."""
    return _features().get("TRIMTAB", STOCK)


def is_edited() -> bool:
    return edits() != STOCK


def build() -> str:
    """Everything about the library that decides the last bits of a logit."""
    kernels = " ".join(name for name in _features() if name != "TRIMTAB")
    return f"llama-cpp-python {llama.__version__}, edits {edits()}, {kernels}"


if __name__ == "__main__":
    print(edits())
