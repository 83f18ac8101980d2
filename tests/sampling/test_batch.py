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
from trimtab.sampling.threads import on_threads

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


def test_callers_on_several_threads_each_get_helpers_and_leave_them_for_the_next():
    def threads_used(_):
        together, used = threading.Barrier(3), set()
        on_threads(lambda: used.add(threading.get_ident()) or together.wait(30), 3)
        return used

    with ThreadPoolExecutor(4) as pool:
        calls = list(pool.map(threads_used, range(40)))
    assert {len(used) for used in calls} == {3}
    assert threads_used(None) == threads_used(None)


def test_a_helpers_failure_reaches_the_caller():
    caller = threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        on_threads(lambda: 1 / (threading.get_ident() == caller), 2)


def test_threads_work_in_a_forked_process():
    assert subprocess.run([sys.executable, "-c", AFTER_A_FORK], capture_output=True, timeout=120).stdout == b"0\n"
