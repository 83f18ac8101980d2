"""The llama.cpp that was built with this package: starting it, its kernels, and its errors."""

from __future__ import annotations

import ctypes
import importlib
import logging
import os
import re
import threading
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

import trimtab_engine

from trimtab.errors import MissingEngineError, ModelError, NoRoomError, brief

_CPU_VARIABLE = "TRIMTAB_CPU"
_NATIVE = "native"
_LIBRARIES = Path(trimtab_engine.__file__).resolve().with_name("lib")
_ERROR_LEVEL = 4
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+")
_NO_MEMORY = re.compile(r"(failed to|unable to|cannot) allocate|out of memory", re.IGNORECASE)
_log = logging.getLogger(__name__)
_errors: deque[str] = deque(maxlen=8)
_starting = threading.Lock()


def _bindings() -> Any:
    """Their annotations describe Python values, where ctypes takes and gives pointers."""
    if not trimtab_engine.NAME:
        raise MissingEngineError("Trimtab was installed without llama.cpp. To compile it, run: trimtab build-engine")
    try:
        return importlib.import_module("trimtab_engine.llama_cpp")
    except (RuntimeError, OSError) as error:
        advice = "To compile it for this machine, run: CMAKE_ARGS= trimtab build-engine"
        raise ModelError(f"llama.cpp cannot start: {error}. {advice}") from None


llama = _bindings()


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _on_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR_LEVEL:
        _errors.append(line)
    _log.debug(line)


def start() -> str:
    """Returns the name of the CPU kernels."""
    with _starting:
        return _start_once()


@cache
def _start_once() -> str:
    llama.llama_log_set(_on_log, None)
    kernels = _load_back_ends()  # First, since a llama.cpp that has none looks for them in the working directory.
    llama.llama_backend_init()
    return kernels


def _load_back_ends() -> str:
    built: list[str] = trimtab_engine.VARIANTS or [_NATIVE]
    wanted = os.environ.get(_CPU_VARIABLE)
    if wanted and wanted not in built:
        raise ModelError(f"{_CPU_VARIABLE}={brief(wanted)}: must be one of {', '.join(built)} in this build")
    if not trimtab_engine.VARIANTS:  # All is linked in.
        return _NATIVE
    for variant in [wanted] if wanted else reversed(built):
        if _load_back_end(_variant_file(variant)):
            break
    else:
        raise ModelError(f"llama.cpp's {variant} kernels do not load on this processor")
    for library in sorted(_LIBRARIES.glob("libggml-*.so")):
        if not library.name.startswith("libggml-cpu-") and not _load_back_end(library):
            _log.warning("Going on without %s: %s", library.name, last_error())
    return variant


def _variant_file(variant: str) -> Path:
    return _LIBRARIES / f"libggml-cpu-{variant}.so"


def _load_back_end(library: Path) -> bool:
    """ggml declines one that needs instructions which the processor lacks."""
    forget_errors()
    return bool(native("ggml", "ggml_backend_load", ctypes.c_void_p, ctypes.c_char_p)(os.fsencode(library)))


@cache
def native(library: str, name: str, result: Any, *parameters: Any) -> Any:
    """A function that the bindings lack."""
    [file] = _LIBRARIES.glob(f"*trimtab-{library}.*")
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.CDLL(os.fspath(file))))


@cache
def cpu_kernels() -> ctypes.CDLL:
    """The library that is in use."""
    kernels = start()
    [file] = _LIBRARIES.glob("*trimtab-ggml-cpu.*") if kernels == _NATIVE else [_variant_file(kernels)]
    return ctypes.CDLL(os.fspath(file))


def build() -> str:
    """All that decides a logit's last bits. For a portable model, the part before the first comma does."""
    kernels = start()
    features = re.findall(r"(\w+) = \S+ \|", llama.llama_print_system_info().decode())
    return f"{trimtab_engine.NAME}, {kernels} kernels, {' '.join(features)}"


def check_memory(what: str, advice: str) -> None:
    """After a call that failed. Raises if it was for a lack of memory."""
    if any(map(_NO_MEMORY.search, _errors.copy())):
        raise NoRoomError(f"there is too little memory for {what}: {last_error()}. {advice}")


def last_error() -> str:
    """llama.cpp returns only a code or a null; the cause is the first error that it logged since the last call."""
    cause = _errors[0].split(": ", 1)[-1] if _errors else "it gave no reason"
    forget_errors()
    return _FOLDERS.sub("", cause)  # It may go into a reply.


def forget_errors() -> None:
    _errors.clear()
