"""Without the edits, logits are the same to the bit within the scheduler's rules. This runs on either library."""

import os
import subprocess
import sys
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.calls import decode, prefill
from trimtab.engines.llamacpp import invariance, library
from trimtab.engines.llamacpp.sources import gguf_for
from trimtab.engines.llamacpp.weights import llama

REPLY = 7


@pytest.fixture(autouse=True)
def as_if_stock(monkeypatch):
    monkeypatch.setattr(library, "edits", lambda: library.STOCK)


def logits(engine, prompt, *, cuts=(), slot=0, mates=(), copied=False):
    """After the prompt and after each token of a reply. `mates` maps other slots to their lengths."""
    for each in range(engine.slots):
        engine.truncate(each, 0)
    first = engine.slots - 1 if copied else slot
    if copied:  # From a longer prompt that starts the same.
        extend(engine, first, prompt[: cuts[0]] + tiny.tokens(9))
        engine.copy(first, slot)
        engine.truncate(first, 0)
        engine.truncate(slot, cuts[0])
    for start, end in pairwise((*(() if copied else (0,)), *cuts, len(prompt))):
        rows = [extend(engine, slot, prompt[start:end], start)]
    for mate in mates:
        extend(engine, mate, tiny.tokens(mates[mate], mate))
    lengths = dict(sorted({slot: len(prompt), **dict(mates)}.items()))
    for index, token in enumerate(tiny.tokens(REPLY)):
        batch = decode(engine, [(each, length + index, token) for each, length in lengths.items()])
        rows.append(batch[list(lengths).index(slot)].copy())
    return np.array(rows)


def extend(engine, slot, tokens, start=0):
    for offset in range(0, len(tokens), engine.chunk):
        rows = prefill(engine, slot, start + offset, tokens[offset : offset + engine.chunk])
    return rows[-1].copy()


def assert_repeatable(engine, length, longest_mate):
    assert engine.runtime.repeatability == "scheduled"
    prompt = tiny.tokens(length, 1)
    scored = prefill(engine, 0, 0, prompt[:20], every_row=True)[-1].copy()
    np.testing.assert_array_equal(scored, extend(engine, 1, prompt[:20]))
    alone = logits(engine, prompt)
    for arrangement in (
        {"cuts": (2, 5, 12), "slot": 1, "mates": {0: 3, 2: longest_mate}},
        {"cuts": (length - 2,), "copied": True, "slot": 2, "mates": {0: 4}},  # Scattered, until they are moved.
        {"mates": dict.fromkeys(range(1, engine.slots), 2)},
    ):
        np.testing.assert_array_equal(logits(engine, prompt, **arrangement), alone, err_msg=str(arrangement))


def assert_repeatable_apart(path):
    """In a process of its own, since the first model that a process runs settles which kernels ggml may use."""
    subprocess.run([sys.executable, "-m", __name__, path], check=True, cwd=Path(__file__).parents[2])


def test_the_real_model(opened):
    engine = opened(SMOL)
    assert engine.batches
    assert not engine.runtime.paces_prefill
    assert "trimtab build-engine" in str(engine.runtime)
    assert_repeatable(engine, 24, 9)


@pytest.mark.sweep
def test_the_real_model_on_a_long_prompt_and_any_number_of_threads(opened):
    engines = [opened(SMOL, context=768, slots=9, threads=threads) for threads in (1, 2)]
    assert_repeatable(engines[0], 300, 600)
    np.testing.assert_array_equal(*(logits(engine, tiny.tokens(40)) for engine in engines))


@pytest.mark.parametrize("dtype", ["auto", "float32", "float16", "bfloat16"])
def test_each_type_of_import(checkpoint, opened, dtype):
    assert_repeatable(opened(checkpoint, dtype=dtype, context=768, slots=9), 300, 600)


@pytest.mark.parametrize("architecture", ["gemma2", "mamba"])
def test_a_sliding_window_and_a_recurrent_state(tmp_path, opened, architecture):
    engine, prompt = opened(tiny.write_gguf(tmp_path, architecture)), tiny.tokens(30)
    arranged = logits(engine, prompt, cuts=(2, 12), slot=2, mates={0: 5})
    np.testing.assert_array_equal(arranged, logits(engine, prompt))


SWEPT = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "IQ4_XS", "IQ3_S")


@pytest.mark.parametrize("kind", ["Q4_K_M", *(pytest.param(kind, marks=pytest.mark.sweep) for kind in SWEPT)])
def test_each_quantisation(tmp_path, import_cache, kind):
    (source,) = gguf_for(str(tiny.write_llama(tmp_path / "wide", **tiny.WIDE)), "float16")
    assert_repeatable_apart(tiny.quantize(source, tmp_path / "quantised.gguf", kind))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K_M", "IQ4_NL"])
def test_the_real_model_quantised(tmp_path, import_cache, kind):
    assert_repeatable_apart(tiny.quantize(*gguf_for(SMOL, "float16"), tmp_path / "quantised.gguf", kind))


def test_scattered_slots_end_up_in_one_pass_over_the_weights(checkpoint, opened, monkeypatch):
    engine, batches, native = opened(checkpoint, slots=8), [], llama.llama_decode

    def record(context, batch):
        batches.append([batch.seq_id[row][0] for row in range(batch.n_tokens)])
        return native(context, batch)

    monkeypatch.setattr(llama, "llama_decode", record)
    for position in range(REPLY):
        decode(engine, [(slot, position, 1) for slot in (0, 3, 5, 7)])
    assert [set(np.diff(batch)) == {1} for batch in (batches[0], batches[-1])] == [False, True]


def test_caches_stay_put_while_other_slots_sit_out_each_step(checkpoint, opened, monkeypatch):
    """As when they have forced tokens, which are a pass of their own."""
    engine, lengths, saved = opened(checkpoint, slots=4), [0] * 4, []
    save = llama.llama_state_seq_get_data
    monkeypatch.setattr(llama, "llama_state_seq_get_data", lambda *given: saved.append(given) or save(*given))
    for slots in [(0, 1, 3), (0, 2, 3)] * REPLY:
        decode(engine, [(slot, lengths[slot], 1) for slot in slots])
        lengths = [length + (slot in slots) for slot, length in enumerate(lengths)]
    assert not saved


def test_the_user_is_told_where_it_does_not_hold(checkpoint, opened, monkeypatch, caplog):
    monkeypatch.setattr(invariance, "ignores_chunks", lambda *_: False)
    assert not opened(checkpoint).repeatable
    assert "a seed may not give the same text" in caplog.text


def test_loading_leaves_no_team_of_threads_with_the_caller(checkpoint, opened, monkeypatch):
    threads, native = set(), llama.llama_decode
    monkeypatch.setattr(llama, "llama_decode", lambda *given: threads.add(threading.current_thread()) or native(*given))
    opened(checkpoint)
    assert [thread.is_alive() for thread in threads] == [False]


def test_the_environment_is_left_as_it_was(checkpoint, opened):
    before = dict(os.environ)
    opened(checkpoint)
    assert dict(os.environ) == before


if __name__ == "__main__":
    from trimtab.engines import open_engine
    from trimtab.engines.protocol import EngineOptions

    library.edits = lambda: library.STOCK
    quantised = open_engine(sys.argv[1], EngineOptions(threads=1, context=512, slots=9))
    assert quantised.batches or "IQ4_NL" in quantised.info.quantization
    assert_repeatable(quantised, 140, 270)
