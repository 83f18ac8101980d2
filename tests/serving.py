"""A real server on loopback: in a thread of the test's own process, or as `trimtab serve`."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import uvicorn.server

from trimtab import Model
from trimtab.local.snapshots import SnapshotStore
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend
from trimtab.server.run import Server, listen, url_of
from trimtab.server.service import Service

# To stop, uvicorn sleeps twice for 0.1 s, and many tests have a server of their own.
uvicorn.server.asyncio = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.005)


@contextmanager
def serve(model_or_backend, limits=None, **options):
    """Yields the URL. `options` are the other fields of `Service`."""
    limits = limits or Limits()
    backend = model_or_backend
    if isinstance(model_or_backend, Model):
        model_or_backend.planner.snapshots = SnapshotStore()  # A test's model was not opened by a server.
        backend = LocalBackend(model_or_backend, limits)
    with listen("127.0.0.1", 0) as listener:
        server = Server(Service(backend, limits, **options), listener, drain_seconds=0)
        thread = threading.Thread(target=server.run_until_told, daemon=True)
        thread.start()
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_process(**settings):
    """Yields the process, whose `log()` is what it has said so far, and the URL. Settings go as variables."""
    variables = {f"TRIMTAB_{name.upper()}": str(value) for name, value in {"port": 0, **settings}.items()}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([sys.executable, "-m", "trimtab", "serve"], env=os.environ | variables, stderr=log) as process,
    ):
        process.log = Path(log.name).read_text
        try:
            wait_until(lambda: "Serving " in process.log() or process.poll() is not None, 600)
            assert process.poll() is None, process.log()
            yield process, re.search(r"Serving .* at (http://\S+)", process.log())[1]
        finally:
            process.kill()
