"""`trimtab build-engine`."""

from __future__ import annotations

from trimtab.cli.loading import log_to_stderr


def build_engine() -> None:
    """Compile llama.cpp for this machine, with the flags in CMAKE_ARGS, such as -DGGML_CUDA=on.

    Without that variable, it only adds an engine that is missing.
    """
    from trimtab.local.engines.llamacpp.installer import install

    log_to_stderr("%(message)s")
    install()
