"""A model that nobody closes, as when a notebook's cell is run again."""

import gc

import pytest

import trimtab
from tests.serving import wait_until
from trimtab import Knobs
from trimtab.local.engines.llamacpp.library import llama


@pytest.fixture
def freed(monkeypatch):
    """What llama.cpp has freed, in order. The cycle collector is off, since it may not run for a long time."""
    names = []

    def record(name):
        free = getattr(llama, name)
        monkeypatch.setattr(llama, name, lambda handle: (free(handle), names.append(name)))

    record("llama_free")
    record("llama_model_free")
    gc.disable()
    yield names
    gc.enable()


def test_a_dropped_model_frees_its_kv_cache_and_then_its_weights(checkpoint, freed):
    model = trimtab.load(checkpoint, engine="llamacpp", context=64, threads=1)
    model.complete("Hi", Knobs(max_tokens=2, banned_phrases=["the"], regex=".*"))
    freed.clear()
    del model
    wait_until(lambda: len(freed) == 2)
    assert freed == ["llama_free", "llama_model_free"]


def test_a_tokenizer_outlives_its_dropped_model(checkpoint, freed):
    tokenizer = trimtab.load(checkpoint, engine="llamacpp", context=64, threads=1).tokenizer
    wait_until(lambda: "llama_free" in freed)
    assert tokenizer.decode(tokenizer.encode("Hi")).strip() == "Hi"
