"""With Trimtab's edits, llama.cpp's logits are the same to the bit however the tokens are grouped and cached."""

import threading

import numpy as np
import pytest

from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.groupings import SIZES, assert_batch_invariant, prefilled
from trimtab import Knobs
from trimtab.local.engines import probes
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.protocol import Run


def quantised(source, kind):
    return tiny.quantize(source, source.with_name(f"{kind}.gguf"), kind)


@pytest.fixture
def wide(tmp_path, import_cache):
    return gguf_for(str(tiny.write_llama(tmp_path / "wide", **tiny.WIDE)), "float16")[0]


@pytest.mark.parametrize("kind", tiny.QUANTISATIONS)
def test_each_quantisation(wide, opened, kind):
    assert_batch_invariant(opened(quantised(wide, kind), context=256), seed=kind)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_float_weights(checkpoint, opened, dtype):
    assert_batch_invariant(opened(checkpoint, dtype=dtype, context=256), seed=dtype)


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_K_M", "Q6_K", "MXFP4_MOE"])
def test_a_mixture_of_experts(tmp_path, opened, kind):
    assert_batch_invariant(opened(quantised(tiny.write_gguf(tmp_path, "llama"), kind), context=256), seed=kind)


@pytest.mark.parametrize("architecture", ["gemma2", "mamba"])
def test_a_sliding_window_and_a_recurrent_state(tmp_path, opened, architecture):
    assert_batch_invariant(opened(tiny.write_gguf(tmp_path, architecture), context=256))


@pytest.mark.parametrize("head_size", [16, 20, 64])  # 20 is no whole number of vectors.
@pytest.mark.parametrize("slots", [1, 5])
def test_long_texts_with_any_head_size(tmp_path, import_cache, opened, head_size, slots):
    folder = tiny.write_llama(tmp_path / "heads", hidden_size=4 * head_size)
    assert_batch_invariant(opened(folder, dtype="float16", context=768, slots=slots), length=700, passes=80)


def test_the_real_model(opened):
    assert_batch_invariant(opened(SMOL), length=40, passes=10, sizes=SIZES[:-3])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M", "IQ4_NL", "F16"])
def test_the_real_model_on_long_texts(tmp_path, import_cache, opened, kind):
    path = tiny.quantize(*gguf_for(SMOL, "float16"), tmp_path / "quantised.gguf", kind)
    assert_batch_invariant(opened(path, context=768, threads=2), length=600, passes=40)


def test_the_number_of_threads_changes_nothing(wide, opened):
    path = quantised(wide, "Q4_K_M")
    one, two = (prefilled(opened(path, threads=threads), tiny.tokens(50)) for threads in (1, 2))
    np.testing.assert_array_equal(one, two)


def test_runs_of_several_slots_share_a_pass(checkpoint, opened):
    runs = [Run(0, 500, [1] * 100), Run(1, 900, [1] * 8), Run(2, 900, [1])]
    assert opened(checkpoint, context=1024).passes(runs) == [runs]


@pytest.mark.parametrize("enough", [True, False])
def test_a_library_that_depends_on_the_batch_is_tried_in_isolation(checkpoint, opened, monkeypatch, caplog, enough):
    monkeypatch.setattr(probes, "ignores_grouping", lambda *_: False)
    if not enough:
        monkeypatch.setattr(probes, "_logits", lambda engine, length, crowded: np.array([crowded]))
    runtime = opened(checkpoint).runtime
    assert runtime.repeatability == ("isolated" if enough else "none")
    assert ("use one slot" in runtime.why_unrepeatable) == ("use one slot" in caplog.text) != enough


def test_loading_leaves_no_team_of_threads_with_the_caller(checkpoint, opened, monkeypatch):
    threads, run = set(), llama.llama_process
    monkeypatch.setattr(llama, "llama_process", lambda *given: threads.add(threading.current_thread()) or run(*given))
    opened(checkpoint)
    assert [thread.is_alive() for thread in threads] == [False]


def test_every_generated_logprob_is_its_echo_score(smol):
    prompt = smol.tokenizer.encode("The lighthouse keeper")
    drawn = smol.complete(prompt, Knobs(seed=5, max_tokens=24, logprobs=0, ignore_eos=True)).tokens
    echo = smol.complete(prompt + [token.id for token in drawn], Knobs(max_tokens=1, logprobs=0), echo=True)
    assert [token.logprob for token in echo.start.prompt[len(prompt) :]] == [token.logprob for token in drawn]


def test_a_turn_that_follows_at_once_evaluates_only_what_is_new(smol):
    messages = [{"role": "user", "content": "Describe a harbour."}]
    first = smol.chat(messages, Knobs(temperature=0, max_tokens=16))
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And at night?"}]
    second = smol.chat(messages, Knobs(max_tokens=1))
    assert second.start.cached_tokens >= first.prompt_tokens + first.output_tokens - 1  # The last was only drawn.


def test_the_model_says_how_it_runs(smol):
    assert (
        str(smol.runtime) == "llamacpp (cpu, Q8_0): portable, so a seed gives one text under any load and on any CPU."
    )
