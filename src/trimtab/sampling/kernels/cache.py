"""Compiled kernels on disk, named by all that they depend on, so that none can be stale.

Numba's own cache misses a change to a callee's file, cannot read a read-only image's folder, and imports the whole
compiler before it loads anything. This one uses Numba's internals, so pyproject.toml bounds its version.
"""

from __future__ import annotations

import hashlib
import logging
import pickle
import sys
import uuid
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from trimtab.folders import cache_folder
from trimtab.knobs import KNOBS
from trimtab.knobs.steps import DEFAULT_ORDER

_HERE = Path(__file__).parent


def folders() -> list[Path]:
    """Kernels are read from any of these, and written to each that takes them."""
    return [cache_folder() / "kernels", _HERE / "__pycache__"]


@cache
def fingerprint(folder: Path, processor: object) -> str:
    sources = [path.read_bytes() for path in (*sorted(folder.glob("*.py")), folder.parent / "noise.py")]
    numeric = [(name, type(knob.default)) for name, knob in KNOBS.items() if isinstance(knob.default, int | float)]
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK
    return hashlib.sha256(repr([sources, DEFAULT_ORDER, numeric, tools, processor]).encode()).hexdigest()[:24]


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("trimtab").warning(message)


class KernelCache(NullCache):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self._name = name

    def _paths(self, context: Any) -> list[Path]:
        name = f"{self._name}-{fingerprint(_HERE, context.codegen().magic_tuple())}.bin"
        return [folder / name for folder in folders()]

    def load_overload(self, signature: object, context: Any) -> Any:
        rtsys.initialize(context)
        for path in self._paths(context):
            with suppress(OSError, zlib.error):  # zlib's checksum turns a damaged file into a miss.
                return CompileResult._rebuild(context, *pickle.loads(zlib.decompress(path.read_bytes())))
        _warn_once("Compiling once for this machine: the sampler's kernels take about half a minute")
        return None

    def save_overload(self, signature: object, compiled: Any) -> None:
        data = zlib.compress(dumps(compiled._reduce()), 1)
        in_cache, in_package = self._paths(compiled.target_context)
        kept_in_package = _write(in_package, data)
        if not _write(in_cache, data):
            # The package's copy is enough on a machine that stays, but goes with a container.
            when = "each fresh install or container" if kept_in_package else "every start"
            _warn_once(
                f"The sampler's kernels cannot be saved in {in_cache.parent}, so {when} compiles them again; "
                "set TRIMTAB_CACHE to a folder that can be written"
            )


def _write(path: Path, data: bytes) -> bool:
    """Atomically, since other processes may be reading."""
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        return False
    return True
