"""Each way for a model's files to go wrong ends with a message that helps, and leaves nothing broken behind."""

import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from filelock import FileLock

from tests.engines.calls import decode, prefill
from trimtab import GenerationError, ModelError
from trimtab.errors import UnavailableError
from trimtab.local.engines import open_engine
from trimtab.local.engines.llamacpp import library
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.protocol import EngineOptions

KILL_HALF_WAY = """
import gguf, itertools, os
calls, quantize = itertools.count(), gguf.quantize
gguf.quantize = lambda *arguments: quantize(*arguments) if next(calls) < 10 else os.kill(os.getpid(), 9)
"""


def fetching(source, prelude=""):
    code = f"{prelude}\nfrom trimtab.local.engines.llamacpp.sources import gguf_for\nprint(*gguf_for({str(source)!r}))"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@contextmanager
def room_for(size):
    """As on a full disk, a write past this size fails after writing what fits."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def leftovers(cache):
    return [path.suffix for path in cache.glob("*.*") if path.suffix != ".lock"]


def test_a_download_killed_half_way(hub, checkpoint, opened):
    hub.repos["owner/tiny"], hub.stalls = checkpoint, "model.safetensors"
    with fetching("owner/tiny") as process:
        stalled = hub.stalled.wait(120)
        process.kill()
    assert stalled
    hub.stalls = None
    opened("owner/tiny")
    assert hub.fetched.count("model.safetensors") == 2


def test_an_import_killed_half_way(checkpoint, import_cache, opened):
    with fetching(checkpoint, KILL_HALF_WAY) as process:
        assert process.wait() == -signal.SIGKILL
    assert leftovers(import_cache) == [".partial"]
    opened(checkpoint)
    assert leftovers(import_cache) == [".gguf"]


def test_two_processes_importing_at_once(checkpoint, opened):
    (target,) = gguf_for(str(checkpoint))
    expected = target.read_bytes()
    target.unlink()
    lock = FileLock(target.with_suffix(".lock"))
    with lock, fetching(checkpoint) as first, fetching(checkpoint) as second:
        notices = [process.stderr.readline() for process in (first, second)]  # So both have found it missing.
        lock.release()
        outputs = [process.communicate() for process in (first, second)]
    assert all("Waiting for another process" in notice for notice in notices)
    assert sorted((path.strip(), "Importing" in shown) for path, shown in outputs) == [
        (str(target), False),
        (str(target), True),
    ]
    assert target.read_bytes() == expected


@pytest.mark.parametrize("kept", [0, 2, 10, 1000, 20_000, -100])
def test_a_truncated_gguf(checkpoint, tmp_path, opened, kept):
    (whole,) = gguf_for(str(checkpoint))
    (tmp_path / "cut.gguf").write_bytes(whole.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"cut\.gguf.*" + ("delete it" if abs(kept) > 4 else "not a GGUF file")):
        opened(tmp_path / "cut.gguf")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_checkpoint(checkpoint, opened, name):
    (checkpoint / name).write_bytes((checkpoint / name).read_bytes()[:-20])
    with pytest.raises(ModelError, match=name):
        opened(checkpoint)


@pytest.mark.parametrize("short_by", [1, 100, 5000, 60_000, 125_000])
def test_a_full_disk_during_an_import(checkpoint, import_cache, opened, short_by):
    (target,) = gguf_for(str(checkpoint))
    size = target.stat().st_size
    target.unlink()
    with pytest.raises(ModelError, match=r"cannot write .*Free some space.*TRIMTAB_CACHE"), room_for(size - short_by):
        gguf_for(str(checkpoint))
    assert not leftovers(import_cache)
    opened(checkpoint)


def test_a_full_disk_during_a_download(hub, checkpoint, opened):
    hub.repos["owner/tiny"] = checkpoint
    with pytest.raises(ModelError, match=r"cannot store owner/tiny.*Free some space.*HF_HOME"), room_for(100_000):
        gguf_for("owner/tiny")
    opened("owner/tiny")


def test_caches_that_cannot_be_written(hub, checkpoint, opened, monkeypatch):
    """Under a plain file, since permissions do not stop root."""
    hub.repos["owner/tiny"] = checkpoint
    monkeypatch.setenv("TRIMTAB_CACHE", str(checkpoint / "config.json" / "cache"))
    with pytest.raises(ModelError, match="point TRIMTAB_CACHE at a folder that you can write to"):
        opened(checkpoint)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(checkpoint / "config.json" / "cache"))
    with pytest.raises(ModelError, match="point HF_HOME at a folder that you can write to"):
        opened("owner/tiny")


def test_a_cached_model_writes_nothing_so_its_caches_may_be_read_only(hub, checkpoint, tmp_path, opened):
    hub.repos["owner/tiny"] = checkpoint
    opened("owner/tiny")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for engine in ("llamacpp", "transformers"):
        opened("owner/tiny", engine=engine)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(("status", "cause"), [(1, "the KV cache is full"), (-3, "it gave no reason")])
def test_a_failure_in_llamacpp_gives_its_cause_and_keeps_the_slot(checkpoint, opened, monkeypatch, status, cause):
    engine, native = opened(checkpoint), llama.llama_process
    prefill(engine, 0, 0, [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(llama, "llama_process", lambda *arguments: native(*arguments) or status)
        with pytest.raises(GenerationError, match=rf"^llama\.cpp could not evaluate the tokens: {cause}$"):
            decode(engine, [(0, 2, 3)])
    assert len(decode(engine, [(0, 2, 3)])) == 1


def test_a_path_that_llamacpp_logs_stays_out_of_the_error(checkpoint, opened, monkeypatch):
    engine = opened(checkpoint)
    line = b"compute: failed at /home/ann/llama.cpp/ggml.c:12 and C:\\ann\\ggml.c, with 3/4 done"
    monkeypatch.setattr(llama, "llama_process", lambda *_: library._on_log(4, line, None) or -3)
    with pytest.raises(GenerationError, match=r": failed at ggml\.c:12 and ggml\.c, with 3/4 done$"):
        prefill(engine, 0, 0, [1, 2])


def test_an_interruption_while_the_caches_are_made_frees_them_before_the_weights(checkpoint, monkeypatch):
    gguf_for(str(checkpoint))
    freed = []
    for name in ("llama_free", "llama_model_free"):
        free = getattr(llama, name)
        monkeypatch.setattr(llama, name, lambda handle, name=name, free=free: freed.append(name) or free(handle))
    with pytest.raises(KeyboardInterrupt):
        open_engine(str(checkpoint), EngineOptions(threads=1), meanwhile=lambda: signal.raise_signal(signal.SIGINT))
    assert freed == [*["llama_free"] * 3, "llama_model_free"]  # Two contexts only measure the cache.


def test_a_model_closed_while_text_is_tokenized_is_freed_afterwards(checkpoint, opened, monkeypatch):
    freed, free, tokenize = [], llama.llama_model_free, llama.llama_tokenize
    gguf_for(str(checkpoint))
    monkeypatch.setattr(llama, "llama_model_free", lambda handle: freed.append(handle) or free(handle))
    engine = opened(checkpoint)

    def close_first(*arguments):
        engine.close()
        assert not freed
        return tokenize(*arguments)

    monkeypatch.setattr(llama, "llama_tokenize", close_first)
    assert engine.tokenizer.decode(engine.tokenizer.encode("the rain")) == "the rain"
    assert len(freed) == 1
    with pytest.raises(UnavailableError, match="closed"):
        engine.tokenizer.encode("the rain")
