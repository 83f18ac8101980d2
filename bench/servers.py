"""Trimtab and its peers as processes on loopback, on one GGUF file with the same threads, slots and context."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from bench.build_llama_server import BINARY
from tests.conftest import SMOL
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.protocol import EngineOptions

TRIMTAB, NO_DRAFTS, LLAMA = "Trimtab", "Trimtab --draft off", "llama-server"
THREADS, SLOTS, CONTEXT = EngineOptions().thread_count(), 8, 2048


def model_file():
    return gguf_for(SMOL)[0]


def commands(*names, model=None, slots=SLOTS, context=CONTEXT):
    """Each named server that is here, without its port. Says which it skips."""
    model = model or model_file()
    binary = Path(os.environ.get("LLAMA_SERVER") or BINARY)
    trimtab = [sys.executable, "-m", "trimtab", "serve", model, "--slots", slots, "--context", context]
    trimtab += ["--threads", THREADS]
    known = {TRIMTAB: trimtab, NO_DRAFTS: [*trimtab, "--draft", "off"]}
    if binary.is_file():
        known[LLAMA] = [binary, "--model", model, "--parallel", slots, "--ctx-size", slots * context]
        # By default it also copies each old prompt's cache aside, which costs time and memory, and is no use here.
        known[LLAMA] += ["--threads", THREADS, "--cache-ram", 0]
    elif LLAMA in names:
        print(f"\nSkipped {LLAMA}, which is not here: set LLAMA_SERVER, or run python -m bench.build_llama_server")
    return {name: known[name] for name in names if name in known}


class Server(NamedTuple):
    url: str
    pid: int

    def megabytes(self):
        """Its peak resident memory, on Linux."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1000


@contextmanager
def running(command):
    """Yields the server's URL as soon as it is ready."""
    with started(command) as server:
        yield server.url


@contextmanager
def started(command):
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
            yield Server(url, process.pid)
        finally:
            process.kill()


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(f"{url}/v1/models", timeout=5):
        return True
    return False
