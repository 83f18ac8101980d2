"""`trimtab build-engine`, with pip's part played by a script. tests/test_install.py runs the real one."""

import logging
from pathlib import Path

import pytest
import trimtab_engine

from trimtab import TrimtabError
from trimtab.local.engines.llamacpp import cuda, installer

CARDS = "NVIDIA H100 80GB HBM3, 9.0\nNVIDIA GeForce RTX 4090, 8.9\nNVIDIA H100 80GB HBM3, 9.0"


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Writes a script into a folder on the PATH, on a machine that has no card or toolkit of its own."""

    def write(name, script="", folder="tools"):
        path = tmp_path / folder / "bin" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    write("c++")
    monkeypatch.setenv("PATH", str(tmp_path / "tools" / "bin"))
    for name in ("CXX", "CUDACXX", "CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cuda, "_USUAL_COMPILERS", ("nvcc",))
    monkeypatch.setattr(trimtab_engine, "BACK_ENDS", [])
    cuda.warn_if_unused.cache_clear()
    return write


@pytest.fixture
def settings():
    """What pip was told to define for CMake."""
    return {}


@pytest.fixture
def package(tmp_path, monkeypatch, caplog, program, settings):
    """The installed engine, whose one file says which build it is."""

    def pip(*arguments):
        settings.update(each.partition("define.")[2].split("=") for each in arguments if "cmake.define." in each)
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


def test_cards_and_a_toolkit_are_found_without_flags(package, program, settings):
    program("nvidia-smi", f"echo '{CARDS}'")
    nvcc = program("nvcc")
    installer.install()
    assert builds_beside(package) == ["new"]
    assert settings == {
        "GGML_CUDA": "ON",
        "CMAKE_CUDA_COMPILER": str(nvcc),
        "CUDAToolkit_ROOT": str(nvcc.parents[1]),
        "CMAKE_CUDA_ARCHITECTURES": "89-real;90-real",
        "TRIMTAB_NATIVE": "OFF",
    }


def test_a_toolkit_that_the_environment_names_comes_first(program, monkeypatch):
    program("nvcc")
    at_home, named = program("nvcc", folder="home"), program("nvcc", folder="named")
    monkeypatch.setenv("CUDA_HOME", str(at_home.parents[1]))
    assert cuda.compiler() == str(at_home)
    monkeypatch.setenv("CUDACXX", str(named))
    assert cuda.compiler() == str(named)


def test_cards_without_a_toolkit_are_named(package, program, caplog):
    program("nvidia-smi", f"echo '{CARDS}'")
    installer.install()
    assert builds_beside(package) == ["old"]
    assert "To use the NVIDIA H100 80GB HBM3, install the CUDA toolkit" in caplog.text


@pytest.mark.parametrize("script", ["echo 'NVIDIA-SMI has failed, since the driver is not running'; exit 9", ""])
def test_a_driver_that_fails_or_lists_nothing_is_no_card(package, program, script):
    program("nvidia-smi", script)
    program("nvcc")
    installer.install()
    assert builds_beside(package) == ["old"]


def test_cuda_is_compiled_once_and_can_be_turned_off(package, program, settings, monkeypatch):
    program("nvidia-smi", f"echo '{CARDS}'")
    program("nvcc")
    monkeypatch.setattr(trimtab_engine, "BACK_ENDS", ["cuda"])
    installer.install()
    assert builds_beside(package) == ["old"]
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=off")
    installer.install()
    assert (builds_beside(package), settings) == (["new"], {})


@pytest.mark.parametrize(
    ("tools", "back_ends", "advice"),
    [
        (["nvcc"], [], "for it, run: trimtab build-engine"),
        ([], [], "Install the CUDA toolkit"),
        ([], ["cuda"], "that the driver suits the toolkit"),
    ],
)
def test_a_start_beside_an_unused_gpu_says_once_what_to_do(
    program, checkpoint, opened, monkeypatch, caplog, tools, back_ends, advice
):
    program("nvidia-smi", f"echo '{CARDS}'")
    for name in tools:
        program(name)
    monkeypatch.setattr(trimtab_engine, "BACK_ENDS", back_ends)
    opened(checkpoint, device="cpu")
    opened(checkpoint, gpu_layers=0)
    assert "GPU" not in caplog.text
    opened(checkpoint)
    opened(checkpoint)
    [message] = [message for message in caplog.messages if "GPU" in message]
    assert "(NVIDIA H100 80GB HBM3)" in message
    assert advice in message


def test_cards_that_were_hidden_are_not_mentioned(program, checkpoint, opened, monkeypatch, caplog):
    program("nvidia-smi", f"echo '{CARDS}'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    opened(checkpoint)
    assert "GPU" not in caplog.text


@pytest.mark.parametrize("line", ["  [{}/100] /usr/bin/c++ -c a.cpp\n", "  [{:3}%] Building CXX object a.o\n"])
def test_progress_is_shown_by_tenths(caplog, line):
    caplog.set_level(logging.INFO)
    installer._follow(map(line.format, range(1, 101)))
    assert [message.strip() for message in caplog.messages] == [f"{tenth}%" for tenth in range(10, 101, 10)]


def test_a_failure_shows_what_pip_said():
    with pytest.raises(TrimtabError, match=r"(?s)pip failed.*no such option"):
        installer._pip("install", "--nonsense")
