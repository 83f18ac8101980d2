"""How the kernels are compiled and cached."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

from trimtab.knobs import KNOBS
from trimtab.knobs.steps import DEFAULT_ORDER

F = TypeVar("F", bound=Callable[..., Any])

# Division by zero gives inf, as in NumPy.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """A function that only other kernels call."""
    return cast(F, njit(function, fastmath=False, no_cpython_wrapper=True, **_OPTIONS))


def vectorised(function: F) -> F:
    """A kernel whose sums may be reordered. Infinities and NaN keep their meaning, since masks are -inf."""
    return cast(F, njit(function, fastmath={"reassoc", "contract", "nsz"}, no_cpython_wrapper=True, **_OPTIONS))


def _fingerprint() -> str:
    folder = Path(__file__).parent
    sources = [path.read_bytes() for path in (*sorted(folder.glob("*.py")), folder.parent / "noise.py")]
    layout = repr([DEFAULT_ORDER, [(name, type(knob.default)) for name, knob in KNOBS.items()]])
    return hashlib.sha256(b"".join(sources) + layout.encode()).hexdigest()


_FINGERPRINT = _fingerprint()


class _Cache(FunctionCache):  # type: ignore[misc]
    """Numba notices a change to an entry's own file, but not to the kernels that it calls."""

    def _index_key(self, signature: object, codegen: object) -> tuple[object, ...]:
        return *super()._index_key(signature, codegen), _FINGERPRINT

    def save_overload(self, signature: object, compiled: object) -> None:
        with suppress(OSError):  # A full disk costs the next start its compile time, and nothing more.
            super().save_overload(signature, compiled)


def entry(signature: Any, *, nogil: bool = True) -> Callable[[F], F]:
    """A kernel that Python calls: compiled on import, and cached on disk."""

    def compile_entry(function: F) -> F:
        dispatcher = njit(function, nogil=nogil, fastmath=False, **_OPTIONS)
        with suppress(RuntimeError):  # No folder is writable.
            dispatcher._cache = _Cache(function)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(F, dispatcher)

    return compile_entry
