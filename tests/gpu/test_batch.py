"""`sample_batch` on a device's logits, beside the same samplers on the host."""

import copy

import numpy as np
import pytest
import torch

from tests.gpu.conftest import DEVICE, INTERPRETED, needs_gpu
from tests.sampling.cases import random_row
from tests.sampling.conftest import tokenizer  # noqa: F401
from trimtab import BatchSamplingError, Knobs, Sampler, sample_batch
from trimtab.sampling import batch, gpu
from trimtab.sampling.gpu import launch

MIXED = [
    {"top_p": 0.9, "presence_penalty": 2},
    {"mirostat": 2},
    {"regex": "[a-c]{2}[0-9]+", "top_k": 5},
    {"temperature": 0, "no_repeat_ngram_size": 1, "penalize_newline": False},
    {"xtc_probability": 1, "xtc_threshold": 0.01},
]


@pytest.fixture
def on_device(monkeypatch):
    """Moves rows to the device. The interpreter's is the host, whose tensors are passed off as a GPU's."""
    if INTERPRETED:
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(gpu, "works_on", lambda device: True)
    return lambda rows: torch.tensor(np.array(rows, np.float32), device=DEVICE)


def test_only_rows_with_other_steps_go_to_the_host(on_device, tokenizer, monkeypatch):  # noqa: F811
    samplers = [Sampler(Knobs(seed=1, **knobs), tokenizer=tokenizer, prompt=[97]) for knobs in MIXED]
    twins = copy.deepcopy(samplers)
    copied = []
    on_host = batch._sample_on_host
    monkeypatch.setattr(batch, "_sample_on_host", lambda *args: copied.append(len(args[1])) or on_host(*args))
    rows = [random_row(np.random.default_rng(0), "peaked", len(tokenizer))] * len(MIXED)
    steps = 3 if INTERPRETED else 200
    for _ in range(steps):
        expected = [twin.sample(row) for twin, row in zip(twins, rows, strict=True)]
        assert sample_batch(samplers, on_device(rows)) == expected
    assert [sampler.tokens for sampler in samplers] == [twin.tokens for twin in twins]
    assert copied == [2] * steps


def test_failed_rows_get_the_hosts_errors_and_record_nothing(on_device):
    samplers = [Sampler(knobs, 2) for knobs in (Knobs(), Knobs(top_k=1), Knobs(banned_tokens=[0]))]
    with pytest.raises(BatchSamplingError) as caught:
        sample_batch(samplers, on_device([[np.nan, 0], [0, 1], [0, -np.inf]]))
    assert caught.value.tokens == [None, 1, None]
    assert "NaN" in str(caught.value.errors[0])
    assert "every token is masked" in str(caught.value.errors[2])
    assert [sampler.tokens for sampler in samplers] == [[], [1], []]


def test_a_strided_view_is_read_and_left_as_it_was(on_device, monkeypatch):
    monkeypatch.setattr(launch, "_ROWS_AT_ONCE", 1)
    logits = on_device([[9, 9], [3, 0], [0, 3]])
    samplers = [Sampler(Knobs(temperature=0, banned_tokens=[0]), 3) for _ in range(2)]
    assert sample_batch(samplers, logits.T) == [1, 2]
    assert logits.tolist() == [[9, 9], [3, 0], [0, 3]]


@needs_gpu
def test_a_seed_gives_one_token_in_any_batch(on_device):
    rng = np.random.default_rng(0)
    rows = on_device([random_row(rng, "flat", 131_072) for _ in range(300)])
    knobs = Knobs(top_p=0.7, frequency_penalty=1, count_prompt=True)
    prompt = rng.integers(500, size=4000)

    def tokens(first, last):
        samplers = [Sampler(knobs.replace(seed=seed), 131_072, prompt) for seed in range(first, last)]
        return sample_batch(samplers, rows[first:last])

    whole = tokens(0, 300)
    assert all(tokens(first, 300) == whole[first:] for first in (0, 1, 170, 299))
