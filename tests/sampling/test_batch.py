import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.sampling.cases import random_knobs, random_row
from trimtab import BatchSamplingError, Knobs, Sampler, SamplingError, sample_batch
from trimtab.errors import BadLogitsError
from trimtab.sampling.threads import ask_for_help

AFTER_A_FORK = """
import os, numpy, trimtab
draw = lambda: trimtab.sample_batch([trimtab.Sampler(trimtab.Knobs(top_k=1), 2) for _ in "ab"], numpy.eye(2), threads=2)
draw()
print(os.waitstatus_to_exitcode(os.wait()[1]) if os.fork() else os._exit(draw() != [0, 1]))
"""


def mixed_samplers(tokenizer):
    rng, size = np.random.default_rng(0), len(tokenizer)
    knobs = [random_knobs(rng, size).replace(no_repeat_ngram_size=None) for _ in range(30)]
    knobs += [Knobs(regex="[a-z]+!", seed=1, ignore_eos=True), Knobs(dry_multiplier=2, dry_allowed_length=1, seed=2)]
    return [Sampler(each, tokenizer=tokenizer) for each in knobs]


@pytest.mark.parametrize("threads", [1, 2, 100])
@pytest.mark.parametrize("form", [np.array, np.asfortranarray, list, lambda rows: torch.tensor(rows).double()])
def test_a_batch_draws_what_its_samplers_would_alone(tokenizer, form, threads):
    rng, together, alone = np.random.default_rng(1), mixed_samplers(tokenizer), mixed_samplers(tokenizer)
    for _ in range(5):
        rows = np.array([random_row(rng, "peaked", len(tokenizer)) for _ in alone])
        expected = [sampler.sample(row) for sampler, row in zip(alone, rows, strict=True)]
        assert sample_batch(together, form(rows), threads=threads) == expected
    assert [sampler.tokens for sampler in together] == [sampler.tokens for sampler in alone]


def test_rows_may_differ_in_size_and_histories_may_grow():
    samplers = [Sampler(Knobs(temperature=0), size) for size in (3, 1000)]
    for _ in range(300):
        sample_batch(samplers, [np.arange(3.0), np.arange(1000.0)])
    assert [sampler.tokens for sampler in samplers] == [[2] * 300, [999] * 300]


def test_a_failing_row_leaves_the_others_drawn():
    samplers = [Sampler(Knobs(temperature=0), 2) for _ in range(3)]
    with pytest.raises(BatchSamplingError, match=r"row 0: .*NaN; row 2: .*masked") as caught:
        sample_batch(samplers, np.array([[np.nan, 0], [0, 1], [-np.inf, -np.inf]]))
    assert caught.value.tokens == [None, 1, None]
    assert {row: type(error) for row, error in caught.value.errors.items()} == {0: BadLogitsError, 2: SamplingError}
    assert [sampler.tokens for sampler in samplers] == [[], [1], []]


def test_a_malformed_batch_draws_nothing():
    first, second = Sampler(Knobs(), 2), Sampler(Knobs(), 2)
    for samplers, rows, threads, words in [
        ([first, first], np.zeros((2, 2)), 1, "twice"),
        ([first, second], np.zeros((3, 2)), 1, "as many rows"),
        ([first, second], np.zeros((2, 3)), 1, "one row of 2"),
        ([first, second], [np.zeros(2), np.zeros(3)], 1, "one row of 2"),
        ([first, second], np.zeros((2, 2)), 0, "threads"),
    ]:
        with pytest.raises(ValueError, match=words):
            sample_batch(samplers, rows, threads=threads)
    assert first.tokens == second.tokens == sample_batch([], []) == []


def test_callers_on_several_threads_share_the_helpers_and_get_their_own_tokens():
    def tokens(seed, threads):
        samplers = [Sampler(Knobs(seed=seed), rows.shape[1], choice=index) for index in range(len(rows))]
        return [sample_batch(samplers, rows, threads=threads) for _ in range(20)]

    rows = np.random.default_rng(0).standard_normal((8, 50_000), np.float32)
    tokens(0, 3)
    before = threading.active_count()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, range(12), [3] * 12)) == [tokens(seed, 1) for seed in range(12)]
    assert threading.active_count() <= before


def test_helpers_run_side_by_side():
    together = threading.Barrier(3, timeout=30)
    ask_for_help(together.wait, 2)
    assert together.wait() in range(3)


def test_a_batch_does_not_wait_for_helpers_that_are_busy():
    free = threading.Event()
    ask_for_help(free.wait, 32)
    try:
        samplers = [Sampler(Knobs(temperature=0), 3) for _ in range(3)]
        assert sample_batch(samplers, np.eye(3), threads=3) == [0, 1, 2]
    finally:
        free.set()


def test_threads_work_in_a_forked_process():
    assert subprocess.run([sys.executable, "-c", AFTER_A_FORK], capture_output=True, timeout=120).stdout == b"0\n"
