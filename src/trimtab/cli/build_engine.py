"""`trimtab build-engine`."""

from __future__ import annotations

from trimtab.cli.loading import log_to_stderr


def build_engine() -> None:
    """Compile and install llama.cpp, edited so that seeds repeat at its full speed.

    CMAKE_ARGS is passed on, as for a GPU.
    """
    from trimtab.local.engines.llamacpp.installer import install

    log_to_stderr("%(message)s")
    install()
