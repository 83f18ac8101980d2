"""Real llama-server and Ollama: installed from conda-forge under .peers/, and run on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from tests.serving import wait_until

CONTEXT, MODEL, KEY = 512, "smol", "a-key-for-the-tests"
_VERSIONS = {"llama.cpp": "9222", "ollama": "0.24.0"}
_FOLDER = Path(__file__).parents[2] / ".peers"


class Peer(NamedTuple):
    url: str
    process: subprocess.Popen

    def kill(self):
        """With the processes that it started."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def _installed(package, program):
    prefix = _FOLDER / f"{package}-{_VERSIONS[package]}"
    done = prefix / "installed"
    if not done.exists():
        if shutil.which("micromamba") is None:
            pytest.fail(f"these tests install {package} with micromamba, which is not on PATH", pytrace=False)
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, *channel, f"{package}={_VERSIONS[package]}=cpu*"], check=True
        )
        done.touch()
    return prefix / "bin" / program


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _environment(home, **more):
    return {"PATH": os.environ["PATH"], "HOME": str(home), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", **more}


@contextmanager
def running(command, environment, port, health_path, seconds=60):
    log = Path(environment["HOME"]) / "log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    peer = Peer(f"http://127.0.0.1:{port}", process)

    def answers():
        assert process.poll() is None, log.read_text(errors="replace")
        time.sleep(0.05)  # Leaves it the processor.
        with suppress(httpx.TransportError):
            return client.get(peer.url + health_path).is_success

    try:
        with httpx.Client(trust_env=False) as client:
            wait_until(answers, seconds)
        yield peer
    finally:
        peer.kill()


def llama_server(gguf, home, *flags):
    port = free_port()
    command = [_installed("llama.cpp", "llama-server"), "--model", gguf, "--alias", MODEL, "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--offline", "--no-webui"]
    command += ["--parallel", "1", "--ctx-size", str(CONTEXT), *flags]
    return running(command, _environment(home), port, "/health")


def ollama_command(url, home, *arguments):
    """What Ollama's own client prints, when it is pointed at a server."""
    command = [_installed("ollama", "ollama"), *arguments]
    environment = _environment(home, OLLAMA_HOST=url, OLLAMA_NO_CLOUD="1")
    return subprocess.run(command, env=environment, input="", capture_output=True, text=True, check=True).stdout


@contextmanager
def ollama(gguf, home):
    program, port = _installed("ollama", "ollama"), free_port()
    environment = _environment(home, OLLAMA_HOST=f"127.0.0.1:{port}", OLLAMA_NO_CLOUD="1")
    modelfile = home / "Modelfile"
    modelfile.write_text(f"FROM {gguf}\nPARAMETER num_thread 1\nPARAMETER num_ctx {CONTEXT}\n")
    with running([program, "serve"], environment, port, "/api/version") as peer:
        subprocess.run([program, "create", MODEL, "-f", modelfile], env=environment, check=True, capture_output=True)
        yield peer
