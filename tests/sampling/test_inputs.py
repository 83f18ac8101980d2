"""What a Sampler takes, and how it refuses the rest."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from trimtab import KnobError, Knobs, Sampler, SamplingError
from trimtab.errors import BadLogitsError

ROW = (np.random.default_rng(0).integers(-40, 40, 1000) / 8).astype(np.float32)  # Exact in every float type.
EDITING = Knobs(seed=1, logit_bias={5: 2}, banned_tokens=[6], repetition_penalty=1.3, smoothing_factor=0.1, top_p=0.9)
FORMS = {
    "float16": lambda: ROW.astype(np.float16),
    "float32": ROW.copy,
    "float64": lambda: ROW.astype(np.float64),
    "big-endian": lambda: ROW.astype(">f4"),
    "strided": lambda: np.repeat(ROW, 2)[::2],
    "reversed": lambda: ROW[::-1].copy()[::-1],
    "read-only": lambda: np.frombuffer(ROW.tobytes(), np.float32),
    "unaligned": lambda: np.frombuffer(b"x" + ROW.tobytes(), np.float32, offset=1),
    "a batch of one": lambda: ROW[None].copy(),
    "list": ROW.tolist,
    "torch float16": lambda: torch.tensor(ROW).half(),
    "torch bfloat16": lambda: torch.tensor(ROW).bfloat16(),
    "torch float32": lambda: torch.tensor(ROW),
    "torch float64": lambda: torch.tensor(ROW).double(),
    "torch strided": lambda: torch.tensor(np.stack([ROW, ROW], axis=1))[:, 0],
    "torch with a gradient": lambda: torch.tensor(ROW, requires_grad=True),
}


def draws(logits, knobs=EDITING):
    sampler = Sampler(knobs, np.shape(logits)[-1])
    return [sampler.sample(logits) for _ in range(20)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_tokens_and_is_left_unchanged(form):
    logits = FORMS[form]()
    assert draws(logits) == draws(ROW.copy())
    assert np.ravel(logits if form == "list" else logits.tolist()).tolist() == ROW.tolist()


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_float64_past_float32s_range_is_neither_infinite_nor_masked(convert):
    sampler = Sampler(Knobs(), 2)
    assert sampler.sample(convert(np.array([0, 1e300]))) == 1
    assert sampler.sample(convert(np.array([-np.inf, -1e300]))) == 1


@pytest.mark.parametrize("values", [{}, {"temperature": 0}, {"allowed_tokens": [1]}, {"logprobs": 2}], ids=str)
@pytest.mark.parametrize(("bad", "cause"), [(np.nan, "NaN"), (-np.nan, "NaN"), (np.inf, "infinity")])
def test_logits_that_are_not_numbers_fail_wherever_they_are(values, bad, cause):
    sampler = Sampler(Knobs(**values), 300)
    for place in range(300):
        row = ROW[:300].copy()
        row[place] = bad
        with pytest.raises(BadLogitsError, match=cause) as caught:
            sampler.draw(row)
    assert (caught.value.status, sampler.tokens) == (500, [])


@pytest.mark.parametrize("values", [{"banned_tokens": [1]}, {"allowed_tokens": [0]}, {"no_repeat_ngram_size": 1}])
def test_an_empty_mask_is_the_requests_fault_and_harms_nothing(values):
    sampler = Sampler(Knobs(**values), 2, prompt=[1])
    with pytest.raises(SamplingError, match="masked") as caught:
        sampler.sample([-np.inf, 0.0])
    assert (type(caught.value), caught.value.status) == (SamplingError, 400)
    assert sampler.sample([0.0, 0.0]) == 0


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Sampler({"top_k": 1}, 5), TypeError, "must be a Knobs"),
        (lambda: Sampler(Knobs()), TypeError, "vocab_size or a tokenizer"),
        (lambda: Sampler(Knobs(), tokenizer="gpt2"), TypeError, "from_huggingface"),
        (lambda: Sampler(Knobs(), 0), ValueError, "at least 1"),
        (lambda: Sampler(Knobs(), 5, [5]), ValueError, "prompt holds token 5"),
        (lambda: Sampler(Knobs(), 5, [-1]), ValueError, "prompt holds token -1"),
        (lambda: Sampler(Knobs(), 5, [1.0]), ValueError, "token ids"),
        (lambda: Sampler(Knobs(), 5, "text"), ValueError, "token ids"),
        (lambda: Sampler(Knobs(logit_bias={5: 1}), 5), KnobError, "logit_bias"),
        (lambda: Sampler(Knobs(regex="a"), 5), KnobError, "regex.*tokenizer"),
        (lambda: Sampler(Knobs(penalize_newline=False), 5), KnobError, "penalize_newline"),
        (lambda: Sampler(Knobs(min_output_tokens=1), 5), KnobError, "end_tokens"),
        (lambda: Sampler(Knobs(), 5).sample(np.zeros(6)), ValueError, "one row of 5"),
        (lambda: Sampler(Knobs(), 5).sample(np.zeros((2, 5))), ValueError, "one row of 5"),
        (lambda: Sampler(Knobs(), 5).sample(np.zeros(5, int)), TypeError, "floats"),
        (lambda: Sampler(Knobs(), 5).sample(torch.zeros(5, dtype=int)), TypeError, "floats"),
        (lambda: Sampler(Knobs(), 5).accept(5), ValueError, "token 5"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("prompt", [iter([1, 2]), np.array([1, 2], np.uint8), torch.tensor([1, 2]), range(1, 3)])
def test_a_prompt_is_any_sequence_of_ids(prompt):
    assert Sampler(Knobs(no_repeat_ngram_size=1), 3, prompt).probabilities([0.0] * 3).tolist() == [1, 0, 0]


def test_samplers_of_unlike_sizes_share_nothing_across_threads():
    rows = [np.resize(ROW, size) for size in (20_000, 10, 50_000, 300)] * 4
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(draws, rows)) == list(map(draws, rows))
