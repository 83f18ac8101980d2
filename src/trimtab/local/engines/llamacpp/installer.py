"""Compiling llama-cpp-python into this environment, lean and with the edits in native/."""

from __future__ import annotations

import logging
import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec

from trimtab.errors import TrimtabError
from trimtab.local.engines.llamacpp.native import cmake_arguments, digest

_PACKAGE = "llama-cpp-python"
_GPU_BACKEND = re.compile(r"ggml-(cuda|hip|musa|sycl|vulkan|opencl)")
_PROGRESS = re.compile(r"\s*\[ *(\d+)(?:/(\d+)|%)\] ")  # Ninja's, or make's.
_LOG_TAIL = 40
_log = logging.getLogger(__name__)


def install() -> None:
    """Compiles only if that would change something. A build that fails leaves the installed library as it was."""
    if find_spec("pip") is None:
        raise TrimtabError("this needs pip in the environment; run `python -m ensurepip` first")
    pinned, others = _requirements()
    wanted = digest()
    may_keep = pinned == f"{_PACKAGE}=={_installed_version()}" and not os.environ.get("CMAKE_ARGS")
    if may_keep and _installed_edits() == wanted:
        _log.info("llama.cpp is up to date.")
    elif may_keep and (backend := _installed_gpu_backend()):
        _log.info("Keeping your %s build of llama.cpp. To build it again, set CMAKE_ARGS as you did for it.", backend)
    else:
        _compile(pinned, wanted)
    _pip("install", pinned, *others)


def _compile(pinned: str, edits: str) -> None:
    compiler = os.environ.get("CXX", "c++").split()[0]
    if sys.platform != "win32" and shutil.which(compiler) is None:
        raise TrimtabError(
            f"compiling llama.cpp needs a C++ compiler, and {compiler} is not on the PATH. "
            "Install one (Debian and Ubuntu: apt install g++; macOS: xcode-select --install), or name yours in CXX."
        )
    if _installed_version():
        _log.warning("This replaces your llama.cpp, so a stored seed may give other text.")
    _log.info("Compiling llama.cpp, which takes a few minutes.")
    arguments = ";".join(["-DLLAVA_BUILD=OFF", *cmake_arguments(edits)])
    # pip keys its cache of wheels by the source alone, so it would reuse one that was built otherwise.
    from_source = ["--no-cache-dir", "--no-binary", _PACKAGE, "--force-reinstall", "--no-deps"]
    _pip("install", "--verbose", *from_source, f"--config-settings=cmake.args={arguments}", pinned)


def _pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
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


def _requirements() -> tuple[str, list[str]]:
    """Those of the llamacpp extra: the bindings, and the rest."""
    listed = [line.partition(";") for line in metadata.requires("trimtab") or ()]
    extra = [requirement.strip() for requirement, _, marker in listed if "llamacpp" in marker]
    [pinned] = [requirement for requirement in extra if requirement.startswith(_PACKAGE)]
    return pinned, [requirement for requirement in extra if requirement != pinned]


def _installed_version() -> str | None:
    try:
        return metadata.version(_PACKAGE)
    except metadata.PackageNotFoundError:
        return None


def _installed_edits() -> str:
    """Asked in another process, since this one must not hold a library that it may replace."""
    command = [sys.executable, "-m", "trimtab.local.engines.llamacpp.library"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _installed_gpu_backend() -> str | None:
    names = " ".join(file.name for file in metadata.files(_PACKAGE) or ())
    found = _GPU_BACKEND.search(names)
    return found[1] if found else None
