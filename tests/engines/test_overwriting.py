"""A loaded model's file is written to. That never changes a reply, and never ends the process."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from tests.engines.calls import prefill
from tests.serving import serve_process, wait_until
from trimtab import load_embedder
from trimtab.errors import WeightsChangedError
from trimtab.folders import cache_folder
from trimtab.local.engines import contents
from trimtab.local.engines.llamacpp import mapping
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.fingerprint import engine_setup

CACHE = cache_folder()  # The usual one, which has the compiled kernels.
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are files mapped, under a lease")


@pytest.fixture
def file(checkpoint, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(gguf_for(str(checkpoint), "float32")[0].read_bytes())
    return path


def logits(engine):
    engine.truncate(0, 0)
    return prefill(engine, 0, 0, [3, 4, 5])[0].copy()


def altered(path):
    return path.read_bytes()[:-4096] + bytes(4096)


def overwrite(path):
    """As `cp -p` does, with a file of the same size and age."""
    status = path.stat()
    path.write_bytes(altered(path))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path):
    os.truncate(path, 0)


def replace(path):
    path.with_suffix(".new").write_bytes(altered(path))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize("change", [overwrite, truncate])
def test_a_model_whose_file_is_overwritten_fails_and_says_why(file, opened, change, caplog):
    engine = opened(file)
    change(file)
    for _ in range(2):
        with pytest.raises(WeightsChangedError, match=r"model\.gguf was overwritten"):
            logits(engine)
    assert caplog.text.count("model.gguf was overwritten") == 1


@pytest.mark.parametrize("change", [replace, os.unlink, os.utime, lambda path: path.write_bytes(path.read_bytes())])
def test_what_leaves_the_loaded_bytes_alone_is_harmless(file, opened, change):
    engine = opened(file)
    before = logits(engine)
    change(file)
    assert np.array_equal(logits(engine), before)


def test_a_writer_waits_for_the_pass_in_flight(file):
    files = mapping.ModelFiles([file])
    size = file.stat().st_size
    with files.unchanged():
        code = "import sys; print(flush=True); open(sys.argv[1], 'w')"
        writer = subprocess.Popen([sys.executable, "-c", code, file], stdout=subprocess.PIPE)
        writer.stdout.readline()
        time.sleep(0.2)
        assert (writer.poll(), file.stat().st_size) == (None, size)
    writer.communicate()
    assert (writer.returncode, file.stat().st_size) == (0, 0)


def test_a_file_that_cannot_be_leased_is_read_into_memory(file, opened):
    expected = logits(opened(file))
    with file.open("r+b"):  # No lease is granted meanwhile, as for another user's file.
        engine = opened(file)
    truncate(file)
    assert np.array_equal(logits(engine), expected)


def test_transformers_keeps_the_weights_that_it_loaded(checkpoint, opened):
    engine = opened(checkpoint, engine="transformers")
    before = logits(engine)
    overwrite(checkpoint / "model.safetensors")
    assert np.array_equal(logits(engine), before)


def test_an_embedding_model_fails_too(tmp_path):
    with load_embedder("sentence-transformers/all-MiniLM-L6-v2", threads=1) as embedder:
        (tmp_path / "e.gguf").write_bytes(embedder.engine.info.files[0].read_bytes())
    with load_embedder(tmp_path / "e.gguf", threads=1) as embedder:
        truncate(tmp_path / "e.gguf")
        with pytest.raises(WeightsChangedError):
            embedder.embed("Rain")


def complete(url, **body):
    return httpx.post(f"{url}/v1/completions", json={"prompt": "the", **body}, trust_env=False, timeout=60)


def test_a_server_outlives_a_truncation_amid_a_reply(file):
    with serve_process(model=file, threads=1, cache=CACHE) as (process, url), ThreadPoolExecutor(1) as pool:
        replying = pool.submit(complete, url, n=64, max_tokens=100, ignore_eos=True)
        wait_until(lambda: "trimtab_running 0" not in httpx.get(f"{url}/metrics", trust_env=False).text)
        truncate(file)
        assert (replying.result().status_code, replying.result().json()["error"]["code"]) == (500, "weights_changed")
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 503
        assert (process.poll(), "model.gguf was overwritten" in process.log()) == (None, True)


def test_a_model_that_is_loaded_on_demand_is_loaded_again(file):
    with serve_process(model=file, threads=1, cache=CACHE, keep_alive=-1) as (_, url):
        before = complete(url, max_tokens=1).json()["system_fingerprint"]
        overwrite(file)
        assert "model.gguf was overwritten" in complete(url, max_tokens=1).json()["error"]["message"]
        assert complete(url, max_tokens=1).json()["system_fingerprint"] != before


def test_the_fingerprint_sees_one_byte_that_no_sample_holds(file, opened, monkeypatch, import_cache):
    engine = opened(file)
    monkeypatch.setattr(contents, "_COARSEST_CLOCK", -1)
    os.truncate(file, 2**24)
    before = engine_setup(engine.info, engine.runtime, 64)["weights"]
    assert len(list((import_cache / "hashes").iterdir())) == 1
    with file.open("r+b") as opened_file:
        opened_file.seek(2**24 - 1)
        opened_file.write(b"x")
    after = engine_setup(engine.info, engine.runtime, 64)["weights"]
    assert (after[:12], after == before) == (before[:12], False)
