"""The Triton kernels against the float64 definitions."""

import copy

import numpy as np
import pytest
import torch

from tests.gpu.conftest import DEVICE, INTERPRETED, needs_gpu
from tests.sampling.cases import ROW_KINDS, random_knobs, random_prompt, random_row
from tests.sampling.test_against_reference import nudged
from trimtab import Knobs, Sampler
from trimtab.sampling.gpu.batch import draw
from trimtab.sampling.gpu.program import runs_on_gpu
from trimtab.sampling.reference import ReferenceSampler

GPU_KNOBS = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "logit_bias", "protected_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "penalize_prompt", "count_prompt"),
    *("penalty_window", "banned_tokens", "allowed_tokens", "no_repeat_ngram_size"),
    *("min_output_tokens", "stop_token_ids", "ignore_eos"),
}


def random_gpu_knobs(rng, size):
    """Two sets together, so that most have several steps."""
    drawn = random_knobs(rng, size).to_dict() | random_knobs(rng, size).to_dict()
    chosen = {name: value for name, value in drawn.items() if name in GPU_KNOBS}
    if "allowed_tokens" in chosen:
        chosen["banned_tokens"] = sorted({*chosen.get("banned_tokens", ())} - {chosen["allowed_tokens"][0]})
    last = rng.permutation(["temperature", "top_k", "top_p", "min_p"]).tolist()
    return Knobs(**chosen, order=["bias", "repetition", "frequency", *last])


def drawn(samplers, rows, dtype=torch.float32):
    return draw(samplers, torch.as_tensor(np.array(rows)).to(DEVICE, dtype)).tolist()


def edge_cases(size, rows, steps):
    """Fails unless each draw is the reference's, or differs by rounding at a cut. Returns how many differ."""
    rng = np.random.default_rng(size)
    cases = [(random_gpu_knobs(rng, size), size, random_prompt(rng, size)) for _ in range(rows)]
    samplers = [Sampler(*case, end_tokens=[0], choice=row % 3) for row, case in enumerate(cases)]
    references = [ReferenceSampler(*case, end_tokens=[0], choice=row % 3) for row, case in enumerate(cases)]
    assert all(map(runs_on_gpu, samplers))
    differing = 0
    for _ in range(steps):
        logits = [random_row(rng, rng.choice(ROW_KINDS), size) for _ in range(rows)]
        for sampler, reference, row, token in zip(samplers, references, logits, drawn(samplers, logits), strict=True):
            if reference.masked(row.astype(float)).max() == -np.inf:
                assert token < 0
                continue
            if copy.deepcopy(reference).sample(row) != token:
                assert any(twin.sample(row) == token for twin in nudged(reference)), sampler.knobs
                differing += 1
            sampler.accept(token)
            reference.output.append(token)
    return differing


@pytest.mark.parametrize("size", [1, 3, 257, 9000])
def test_random_knobs_give_the_references_tokens(size):
    assert edge_cases(size, *((6, 2) if INTERPRETED else (300, 4))) <= 1


@needs_gpu
@pytest.mark.parametrize("size", [32_000, 50_257, 131_072, 151_936, 262_144])
def test_real_vocabulary_sizes(size):
    assert edge_cases(size, 128, 3) <= 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_what_the_host_gives(dtype):
    rows = torch.tensor(random_row(np.random.default_rng(0), "peaked", 2048)).to(dtype).float().expand(2, -1).numpy()
    knobs = [Knobs(seed=1, temperature=3, top_k=50), Knobs(seed=2, temperature=3, top_p=0.8, repetition_penalty=1.3)]
    samplers = [Sampler(each, 2048, range(50)) for each in knobs]
    assert drawn(samplers, rows, dtype) == [sampler.sample(rows[0]) for sampler in samplers]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_logit_fails_its_row_even_under_a_mask(bad):
    knobs = [Knobs(), Knobs(banned_tokens=[1]), Knobs(allowed_tokens=[0]), Knobs(logit_bias={1: -5}), Knobs(top_k=1)]
    tokens = drawn([Sampler(each, 3) for each in knobs], [*[[0, bad, 1]] * 4, [0, 2, 1]])
    assert max(tokens[:4]) < 0
    assert tokens[4] == 1


def test_the_largest_and_smallest_logits():
    rows = [[-3e38, 3e38, 3e38, -np.inf], [-3.4e38, -np.inf, -3.4e38, -np.inf], [0.0, -0.0, 1e-45, -1e-45]]
    for knobs in (Knobs(top_p=0.4), Knobs(top_k=2, temperature=1e-20), Knobs(min_p=0.5, repetition_penalty=2)):
        samplers = [Sampler(knobs.replace(seed=5), 4, [0, 1]) for _ in rows]
        assert drawn(samplers, rows) == [sampler.sample(row) for sampler, row in zip(samplers, rows, strict=True)]


@pytest.mark.parametrize(
    "knobs",
    [
        {"xtc_probability": 1},
        {"top_p": 0.9, "min_keep": 2},
        {"dynatemp_range": 0.5},
        {"temperature": 1e-40},
        {"top_k": 2, "presence_penalty": 1, "order": ["top_k"]},
        {"repetition_penalty": 2, "presence_penalty": 1, "order": ["frequency"]},
    ],
)
def test_other_steps_and_orders_are_left_to_the_host(knobs):
    assert not runs_on_gpu(Sampler(Knobs(**knobs), 5))
