"""This machine's NVIDIA cards and CUDA toolkit, as they are seen without a back end for them."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

_QUERY = ("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader")
_QUERY_SECONDS = 20
_USUAL_COMPILERS = ("nvcc", "/usr/local/cuda/bin/nvcc", "/opt/cuda/bin/nvcc")  # Installers leave it off the PATH.
_log = logging.getLogger(__name__)


class NvidiaCard(NamedTuple):
    name: str
    architecture: str  # As CMake names it: "90" for compute capability 9.0.


def cards() -> list[NvidiaCard]:
    """None without a driver that works."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_QUERY_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rpartition(", ") for line in listing.splitlines())
    return [NvidiaCard(name, capability.replace(".", "")) for name, _, capability in rows if name]


def compiler() -> str | None:
    """The path of nvcc. One that the environment names comes first."""
    in_toolkits = [f"{root}/bin/nvcc" for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))]
    candidates = [os.environ.get("CUDACXX", ""), *in_toolkits, *_USUAL_COMPILERS]
    return next(filter(None, map(shutil.which, candidates)), None)


@cache
def warn_if_unused(advice: Callable[[], str]) -> None:
    """For a model that runs on the CPU unasked. It is said once, and not of cards that were hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (unused := cards()):
        _log.warning("Running on the CPU, though this machine has a GPU (%s). %s", unused[0].name, advice())
