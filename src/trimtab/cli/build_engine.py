"""`trimtab build-engine`."""

from __future__ import annotations

from trimtab.cli.loading import log_to_stderr


def build_engine() -> None:
    """Compile llama.cpp for this machine: with CUDA if it has an NVIDIA card and the toolkit, and with Metal on a Mac.

    An engine that has all that is left alone, unless CMAKE_ARGS is set, as to -DGGML_VULKAN=on.
    """
    from trimtab.local.engines.llamacpp.installer import install

    log_to_stderr("%(message)s")
    install()
