"""Fetching and patching llama.cpp's source, from a stand-in for the package index."""

import hashlib
import io
import json
import subprocess
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import trimtab_engine

from engine import source

PATCH = "Why\n\n--- a/{0}\n+++ b/{0}\n@@ -1 +1 @@\n-stock\n+{1}\n"
RELEASES = {"1.0": ("stock", "stock"), "1.1": ("stock", "stock"), "2.0": ("stock", "rewritten")}


def archive_of(version, texts):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, text in zip(("a.c", "b.c"), texts, strict=True):
            entry = tarfile.TarInfo(f"llama_cpp_python-{version}/vendor/llama.cpp/{name}")
            entry.size = len(text) + 1
            tar.addfile(entry, io.BytesIO(f"{text}\n".encode()))
    return data.getvalue()


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """It is pinned to 1.0, and lies in a git repository, as a checkout's does."""
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    listing = tmp_path / "index" / "llama-cpp-python"
    listing.mkdir(parents=True)
    for version, texts in RELEASES.items():
        (listing / f"llama_cpp_python-{version}.tar.gz").write_bytes(archive_of(version, texts))
    folder = tmp_path / "engine"
    patches = folder / "patches" / "llama.cpp"
    patches.mkdir(parents=True)
    (patches / "01-first.patch").write_text(PATCH.format("a.c", "first"))
    (patches / "02-second.patch").write_text(PATCH.format("b.c", "second"))
    pinned = hashlib.sha256((listing / "llama_cpp_python-1.0.tar.gz").read_bytes()).hexdigest()
    (folder / "pin.json").write_text(json.dumps({"version": "1.0", "sha256": pinned}))
    monkeypatch.setattr(source, "HERE", folder)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=listing.parent)) as index:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{index.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("TRIMTAB_ENGINE_ARCHIVE", raising=False)
        threading.Thread(target=index.serve_forever, args=(0.01,)).start()
        yield folder
        index.shutdown()


def test_the_installed_engine_was_built_from_this_checkout():
    assert source.engine_name() == trimtab_engine.NAME, "run `make lint`, which installs it again"


def test_a_changed_patch_touches_only_its_own_file(recipe, tmp_path):
    tree = source.prepare(tmp_path / "build") / source.LLAMA_CPP
    assert [(tree / name).read_text() for name in ("a.c", "b.c")] == ["first\n", "second\n"]
    before = {path.name: path.stat().st_mtime_ns for path in tree.iterdir()}
    (recipe / "patches" / "llama.cpp" / "02-second.patch").unlink()
    source.prepare(tmp_path / "build")
    assert (tree / "b.c").read_text() == "stock\n"
    assert [path.name for path in tree.iterdir() if path.stat().st_mtime_ns > before[path.name]] == ["b.c"]


def test_another_archive_than_the_pinned_one_is_refused(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_ENGINE_ARCHIVE", str(next(tmp_path.rglob("*-1.1.tar.gz"))))
    with pytest.raises(source.SourceError, match="is not the pinned"):
        source.prepare(tmp_path / "build")


def test_the_pin_moves_only_if_every_patch_applies(recipe, tmp_path):
    with pytest.raises(source.SourceError, match=r"(?s)02-second\.patch does not apply.*b\.c.*The pin stays"):
        source.move_pin(tmp_path / "build", "2.0")
    with pytest.raises(source.SourceError, match=r"has no llama_cpp_python-3\.0"):
        source.move_pin(tmp_path / "build", "3.0")
    assert source.Pin.read().version == "1.0"
    source.move_pin(tmp_path / "build", "1.1")
    assert source.pinned_archive(tmp_path / "elsewhere").name == "llama_cpp_python-1.1.tar.gz"
