"""How the kernels are compiled: without fast maths, so that no processor reorders a sum or fuses a product."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

from trimtab.sampling.kernels.cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# Division by zero gives inf, as in NumPy.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    """A function that only other kernels call."""
    return cast(F, njit(function, fastmath=False, no_cpython_wrapper=True, **_OPTIONS))


def inlined(function: F) -> F:
    """A kernel that is pasted into its callers, to compile sooner: a real one compiles all that it calls again."""
    return cast(F, njit(function, inline="always", **_OPTIONS))


def entry(signature: Any) -> Callable[[F], F]:
    """A kernel that Python calls, without the GIL: compiled on import, and cached on disk."""

    def compile_entry(function: F) -> F:
        dispatcher = njit(function, nogil=True, fastmath=False, **_OPTIONS)
        dispatcher._cache = KernelCache(function.__name__)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return cast(F, dispatcher)

    return compile_entry
