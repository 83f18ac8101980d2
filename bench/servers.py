"""Trimtab and its peers as processes on loopback, on one GGUF file with the same threads, slots and context."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from bench.build_llama_server import BINARY
from tests.conftest import SMOL
from trimtab.engines.llamacpp.sources import gguf_for
from trimtab.engines.protocol import EngineOptions

TRIMTAB, FAST = "Trimtab", "Trimtab --no-repeatable"
LLAMA, PYTHON = "llama-server", "llama-cpp-python"
THREADS, SLOTS, CONTEXT = EngineOptions().thread_count(), 8, 2048


def model_file():
    return gguf_for(SMOL)[0]


def commands(*names):
    """Each named server that is here, without its port. Says which it skips."""
    model, binary = model_file(), Path(os.environ.get("LLAMA_SERVER") or BINARY)
    trimtab = [sys.executable, "-m", "trimtab", "serve", model, "--slots", SLOTS, "--context", CONTEXT]
    python = [sys.executable, "-m", "llama_cpp.server", "--model", model, "--n_ctx", CONTEXT, "--host", "127.0.0.1"]
    python += ["--n_threads", THREADS, "--n_threads_batch", THREADS]
    known = {
        TRIMTAB: [*trimtab, "--threads", THREADS],
        FAST: [*trimtab, "--threads", THREADS, "--no-repeatable"],
        LLAMA: [binary, "--model", model, "--parallel", SLOTS, "--ctx-size", SLOTS * CONTEXT, "--threads", THREADS],
        # By default it cuts a reply short when another request comes, and keeps the logits of every token.
        PYTHON: [*python, "--interrupt_requests", "false", "--logits_all", "false", "--verbose", "false"],
    }
    absent = {
        LLAMA: not binary.is_file() and "set LLAMA_SERVER, or run python -m bench.build_llama_server",
        PYTHON: not find_spec("sse_starlette") and "pip install 'llama-cpp-python[server]'",
    }
    for name in filter(absent.get, names):
        print(f"\nSkipped {name}, which is not here: {absent[name]}")
    return {name: known[name] for name in names if not absent.get(name)}


@contextmanager
def running(command):
    """Yields the server's URL as soon as it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log) as process,
    ):
        try:
            while not _answers(url):
                if process.poll() is not None:
                    raise RuntimeError(f"{command} ended:\n{Path(log.name).read_text()}")
                time.sleep(0.02)
            yield url
        finally:
            process.kill()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/v1/models", timeout=5):
        return True
    return False
