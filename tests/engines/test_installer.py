"""`trimtab build-engine`, with pip's part played by a script. tests/test_install.py runs the real one."""

import logging
import shutil
import subprocess
from pathlib import Path

import pytest

from trimtab import TrimtabError
from trimtab.local.engines.llamacpp import installer, native


@pytest.fixture
def pip_calls(monkeypatch, caplog):
    calls = []
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.setattr(installer, "_pip", lambda *arguments: calls.append(" ".join(arguments)))
    return calls


def installed(monkeypatch, edits, gpu=None):
    monkeypatch.setattr(installer, "_installed_edits", lambda: edits)
    monkeypatch.setattr(installer, "_installed_gpu_backend", lambda: gpu)


@pytest.mark.parametrize("before", ["stock", "0ld3d1t5"])
def test_an_upgrade_compiles_afresh_and_warns_of_seeds(pip_calls, monkeypatch, caplog, before):
    installed(monkeypatch, before)
    installer.install()
    assert "--no-cache-dir" in pip_calls[0]
    assert f"-DTRIMTAB_EDITS={native.digest()}" in pip_calls[0]
    assert "gguf" in pip_calls[1]
    assert "a stored seed may give other text" in caplog.text


@pytest.mark.parametrize(("edits", "gpu"), [(native.digest(), None), ("stock", "cuda")])
def test_a_library_that_is_as_wanted_or_for_a_gpu_is_kept(pip_calls, monkeypatch, edits, gpu):
    installed(monkeypatch, edits, gpu)
    installer.install()
    assert not any("--force-reinstall" in call for call in pip_calls)
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    installer.install()
    assert any("--force-reinstall" in call for call in pip_calls)


def test_a_missing_compiler_is_named_before_anything_is_done(pip_calls, monkeypatch):
    installed(monkeypatch, "stock")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(TrimtabError, match=r"needs a C\+\+ compiler, and no-such-compiler is not"):
        installer.install()
    assert pip_calls == []


@pytest.mark.parametrize("line", ["  [{}/100] /usr/bin/c++ -c a.cpp\n", "  [{:3}%] Building CXX object a.o\n"])
def test_progress_is_shown_by_tenths(caplog, line):
    caplog.set_level(logging.INFO)
    installer._follow(map(line.format, range(1, 101)))
    assert [message.strip() for message in caplog.messages] == [f"{tenth}%" for tenth in range(10, 101, 10)]


def test_a_failure_shows_what_pip_said():
    with pytest.raises(TrimtabError, match=r"(?s)pip failed.*no such option"):
        installer._pip("install", "--nonsense")


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")
def test_an_edit_that_no_longer_applies_stops_the_build(tmp_path):
    source = tmp_path / "ggml/src/ggml-cpu/ggml-cpu.cpp"
    source.parent.mkdir(parents=True)
    source.write_text("// Rewritten upstream.")
    command = ["cmake", f"-DPROJECT_SOURCE_DIR={tmp_path}", "-P", Path(native.__file__).with_name("edits.cmake")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode != 0
    assert "edit no longer applies" in done.stderr
