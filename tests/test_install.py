import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import SMOL
from trimtab.local.engines.llamacpp import native

ROOT = Path(__file__).parent.parent


@pytest.mark.sweep
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_model(tmp_path, monkeypatch, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    location = ROOT.as_uri().replace("file://", "git+file://localhost")  # An old pip refuses a URL without a host.
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        location = next(tmp_path.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "env")
    monkeypatch.setenv("PIP_CONSTRAINT", str(ROOT / "constraints.txt"))
    run("env/bin/pip", "install", f"trimtab @ {location}")
    run("env/bin/trimtab", "build-engine")
    assert run("env/bin/python", "-m", "trimtab.local.engines.llamacpp.library").strip() == native.digest()
    assert "torch" not in run("env/bin/pip", "list")
    knobs = ["--temperature", "0", "--threads", "1", "--max-tokens", "12"]
    assert "Paris" in run("env/bin/trimtab", "run", SMOL, "What is the capital of France?", *knobs)
