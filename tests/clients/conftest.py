"""Each client runs in a process of its own, with its defaults, with its telemetry off, and on loopback alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
_PEERS = Path(__file__).parents[2] / ".peers"
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
# Runs before a Python client. It ends the process, since a library might swallow an exception.
_LOOPBACK_ONLY = """
import os, sys
def check(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print("the client looked up", arguments[0], file=sys.stderr, flush=True)
        os._exit(1)
sys.addaudithook(check)
exec(sys.stdin.read(), {"__name__": "__main__"})
"""


def _run(command, source, url, folder):
    """Returns what the program printed. Its environment is bare, so that no real key or address can reach it."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "SERVER": url, **_NO_TELEMETRY}
    done = subprocess.run(
        command, input=source, env=environment, cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def python(tmp_path):
    return lambda source, url: _run([sys.executable, "-c", _LOOPBACK_ONLY], source, url, tmp_path)


def npm_installed(project, name, *flags):
    """The folder under .peers/ that has the packages of the project's package-lock.json."""
    if shutil.which("npm") is None:
        pytest.fail("these tests install their clients with npm, which is not on PATH", pytrace=False)
    folder, lock = _PEERS / name, (project / "package-lock.json").read_text()
    installed = folder / "installed"
    if not installed.exists() or installed.read_text() != lock:
        folder.mkdir(parents=True, exist_ok=True)
        for file in ("package.json", "package-lock.json"):
            shutil.copy(project / file, folder)
        subprocess.run(["npm", "ci", "--no-audit", "--no-fund", *flags], cwd=folder, check=True)
        installed.write_text(lock)
    return folder


@pytest.fixture(scope="session")
def node():
    folder = npm_installed(PROGRAMS, "ai-sdk", "--ignore-scripts")
    return lambda source, url: _run(["node", "--input-type=module"], source, url, folder)
