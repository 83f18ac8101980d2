"""`trimtab build-engine`, with pip's part played by a script. tests/test_install.py runs the real one."""

import logging
from pathlib import Path

import pytest
import trimtab_engine

from trimtab import TrimtabError
from trimtab.local.engines.llamacpp import installer


@pytest.fixture
def package(tmp_path, monkeypatch, caplog):
    """The installed engine, whose one file says which build it is."""

    def pip(*arguments):
        built = Path(arguments[arguments.index("--target") + 1], "trimtab_engine")
        built.mkdir()
        (built / "build").write_text("new")

    folder = tmp_path / "trimtab_engine"
    folder.mkdir()
    (folder / "build").write_text("old")
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    monkeypatch.setattr(installer, "_PACKAGE", folder)
    monkeypatch.setattr(installer, "_pip", pip)
    return folder


def builds_beside(package):
    return [path.read_text() for path in package.parent.rglob("build")]


def test_an_engine_is_replaced_only_when_flags_are_given(package, monkeypatch, caplog):
    installer.install()
    assert builds_beside(package) == ["old"]
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    installer.install()
    assert builds_beside(package) == ["new"]
    assert "a stored seed may give other text" in caplog.text


def test_a_missing_engine_is_added(package, monkeypatch):
    monkeypatch.setattr(trimtab_engine, "NAME", "")
    installer.install()
    assert builds_beside(package) == ["new"]


def test_a_build_that_makes_nothing_leaves_the_old_engine(package, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "")
    monkeypatch.setattr(installer, "_pip", lambda *_: None)
    with pytest.raises(TrimtabError):
        installer.install()
    assert builds_beside(package) == ["old"]


def test_a_missing_compiler_is_named_before_anything_is_done(package, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(TrimtabError, match=r"needs a C\+\+ compiler, and no-such-compiler is not"):
        installer.install()
    assert builds_beside(package) == ["old"]


@pytest.mark.parametrize("line", ["  [{}/100] /usr/bin/c++ -c a.cpp\n", "  [{:3}%] Building CXX object a.o\n"])
def test_progress_is_shown_by_tenths(caplog, line):
    caplog.set_level(logging.INFO)
    installer._follow(map(line.format, range(1, 101)))
    assert [message.strip() for message in caplog.messages] == [f"{tenth}%" for tenth in range(10, 101, 10)]


def test_a_failure_shows_what_pip_said():
    with pytest.raises(TrimtabError, match=r"(?s)pip failed.*no such option"):
        installer._pip("install", "--nonsense")
