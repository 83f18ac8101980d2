"""The cache of compiled kernels, tried on a kernel that compiles at once."""

import shutil
from pathlib import Path

import pytest
from numba import types

from trimtab.sampling.kernels import cache
from trimtab.sampling.kernels.jit import entry


@pytest.fixture
def folders(tmp_path, monkeypatch):
    folders = [tmp_path / "user", tmp_path / "install"]
    monkeypatch.setattr(cache, "folders", lambda: folders)
    cache._warn_once.cache_clear()
    return folders


def compiles():
    """Whether defining the kernel had to compile it."""

    @entry(types.int64(types.int64))
    def double(value):
        return 2 * value

    assert double(21) == 42
    return not double.stats.cache_hits


def block(folder):
    """Unlike permissions, this stops root too."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.touch()


def test_a_kernel_compiles_once_and_says_so(folders, caplog):
    assert [compiles(), compiles()] == [True, False]
    assert [record.message[:14] for record in caplog.records] == ["Compiling once"]


@pytest.mark.parametrize("unusable", [0, 1])
def test_either_folder_is_enough(folders, unusable):
    block(folders[unusable])
    assert [compiles(), compiles()] == [True, False]


def test_a_cache_folder_that_cannot_be_written_is_named_even_so(folders, caplog):
    block(folders[0])
    compiles()
    assert f"cannot be saved in {folders[0]}, so each fresh install or container compiles" in caplog.text


def test_with_nowhere_to_write_it_works_and_says_what_to_set(folders, caplog):
    for folder in folders:
        block(folder)
    assert [compiles(), compiles()] == [True, True]
    assert caplog.text.count("TRIMTAB_CACHE") == caplog.text.count("every start compiles") == 1


def test_a_damaged_file_is_replaced(folders, tmp_path):
    compiles()
    for path in tmp_path.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-10])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("changed", ["kernels/ranking.py", "noise.py"])
def test_a_change_to_a_callee_is_a_miss(folders, tmp_path, monkeypatch, changed):
    compiles()
    copy = shutil.copytree(Path(cache.__file__).parents[1], tmp_path / "copy", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(cache, "_HERE", copy / "kernels")
    assert not compiles()
    (copy / changed).write_text("")
    cache.fingerprint.cache_clear()
    assert compiles()
