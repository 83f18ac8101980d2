"""Each client runs in a process of its own, with its defaults, with its telemetry off, and on loopback alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
_NODE_FOLDER = Path(__file__).parents[2] / ".peers" / "ai-sdk"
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


@pytest.fixture(scope="session")
def node():
    """With the packages of programs/package-lock.json, installed under .peers/."""
    if shutil.which("npm") is None:
        pytest.fail("these tests install the AI SDK with npm, which is not on PATH", pytrace=False)
    lock = (PROGRAMS / "package-lock.json").read_text()
    installed = _NODE_FOLDER / "installed"
    if not installed.exists() or installed.read_text() != lock:
        _NODE_FOLDER.mkdir(parents=True, exist_ok=True)
        for name in ("package.json", "package-lock.json"):
            shutil.copy(PROGRAMS / name, _NODE_FOLDER)
        subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=_NODE_FOLDER, check=True)
        installed.write_text(lock)
    return lambda source, url: _run(["node", "--input-type=module"], source, url, _NODE_FOLDER)
