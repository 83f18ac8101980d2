"""Compiling llama.cpp for this machine, in place of the one that came with the package."""

from __future__ import annotations

import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

import trimtab_engine

from trimtab.errors import TrimtabError
from trimtab.local.engines.llamacpp import cuda

_PACKAGE = Path(trimtab_engine.__file__).parent
_PROGRESS = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ")  # Ninja's, or make's.
_CUDA_OFF = re.compile(r"-DGGML_CUDA(:BOOL)?=(0|off|no|false)\b", re.IGNORECASE)
_LOG_TAIL = 40
_log = logging.getLogger(__name__)


def install() -> None:
    """A build that fails leaves the installed engine as it was."""
    for_cards = _cuda_settings()
    adds_cuda = for_cards and "cuda" not in trimtab_engine.BACK_ENDS
    if trimtab_engine.NAME and not adds_cuda and "CMAKE_ARGS" not in os.environ:
        _log.info("llama.cpp is installed. To compile it for this machine, set CMAKE_ARGS, even to nothing.")
        return
    _check_tools()
    if trimtab_engine.NAME:
        _log.warning("This replaces Trimtab's llama.cpp, so a stored seed may give other text.")
    _log.info(
        "Compiling llama.cpp, which takes %s.", "over an hour of one core's time" if for_cards else "a few minutes"
    )
    # CMAKE_ARGS comes after these on CMake's command line, and so wins.
    settings = [f"--config-settings=cmake.define.{name}={value}" for name, value in for_cards.items()]
    try:
        # Beside the package, so that the new one can be renamed into its place.
        with tempfile.TemporaryDirectory(prefix=".trimtab-", dir=_PACKAGE.parent) as scratch:
            _pip("install", "--verbose", "--no-deps", *settings, "--target", scratch, os.fspath(_PACKAGE / "recipe"))
            _swap(Path(scratch, _PACKAGE.name), aside=Path(scratch, "replaced"))
    except OSError as error:
        raise TrimtabError(f"cannot write to {_PACKAGE.parent}: {error.strerror}") from None


def _cuda_settings() -> dict[str, str]:
    """CMake's, for the cards that are here. Metal needs none: llama.cpp builds it on every Mac."""
    cards = cuda.cards()
    if not cards or _CUDA_OFF.search(os.environ.get("CMAKE_ARGS", "")):
        return {}
    compiler = cuda.compiler()
    if compiler is None:
        _log.warning("To use the %s, install the CUDA toolkit or name its nvcc in CUDACXX.", cards[0].name)
        return {}
    _log.info("Found %s, and the CUDA toolkit's %s.", ", ".join(card.name for card in cards), compiler)
    return {
        "GGML_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": compiler,
        "CUDAToolkit_ROOT": os.fspath(Path(compiler).parents[1]),  # Or another toolkit's libraries may be taken.
        "CMAKE_CUDA_ARCHITECTURES": ";".join(sorted({f"{card.architecture}-real" for card in cards})),
        "TRIMTAB_NATIVE": "OFF",  # Each back end is then a library of its own, so the CPU's works without the driver.
    }


def _check_tools() -> None:
    if find_spec("pip") is None:
        raise TrimtabError("this needs pip in the environment; run `python -m ensurepip` first")
    compiler = (os.environ.get("CXX") or "c++").split()[0]
    if sys.platform != "win32" and shutil.which(compiler) is None:
        raise TrimtabError(
            f"compiling llama.cpp needs a C++ compiler, and {compiler} is not on the PATH. "
            "Install one (Debian and Ubuntu: apt install g++; macOS: xcode-select --install), or name yours in CXX."
        )


def _swap(built: Path, aside: Path) -> None:
    _PACKAGE.rename(aside)
    try:
        built.rename(_PACKAGE)
    except BaseException:
        aside.rename(_PACKAGE)
        raise


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        assert process.stdout is not None
        tail = _follow(process.stdout)
    if process.returncode:
        raise TrimtabError(f"pip failed. Its last lines were:\n{tail}")


def _follow(lines: Iterable[str]) -> str:
    """Logs each tenth of the compile. Returns the end of the output."""
    tail: deque[str] = deque(maxlen=_LOG_TAIL)
    tenths = 0
    for line in lines:
        tail.append(line)
        if progress := _PROGRESS.match(line):
            done = 10 * int(progress[1]) // int(progress[2] or 100)
            if done > tenths:
                tenths = done
                _log.info("  %d%%", 10 * tenths)
    return "".join(tail).rstrip()
