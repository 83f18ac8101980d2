"""Steps written in Python: users' own, and `infill`."""

import numpy as np
import pytest

from trimtab import Knobs, Sampler, SamplingError, register_step, sample_batch
from trimtab.knobs.steps import CUSTOM_STEPS

LOGITS = np.log([0.5, 0.2, 0.15, 0.1, 0.05]).astype(np.float32)


@pytest.fixture
def sampler_with():
    def make(step, order=("mine",), prompt=(), **values):
        register_step("mine", override=True)(step)
        return Sampler(Knobs(order=order, seed=0, **values), 5, prompt)

    yield make
    del CUSTOM_STEPS["mine"]


def drop_best(logits, history):
    logits[logits.argmax()] = -np.inf


@pytest.mark.parametrize(("order", "kept"), [(["mine"], [1, 2]), (["top_k", "mine"], [1])])
def test_a_step_runs_where_the_order_names_it(sampler_with, order, kept):
    sampler, row = sampler_with(drop_best, order, top_k=2), LOGITS.copy()
    assert np.flatnonzero(sampler.probabilities(row)).tolist() == kept
    assert sampler.trace(row).cut_by(0) == "mine"
    assert sampler.sample(row) in kept and sample_batch([sampler], [row])[0] in kept
    assert np.array_equal(row, LOGITS)


def test_greedy_decoding_runs_it(sampler_with):
    assert sampler_with(drop_best, temperature=0).sample(LOGITS) == 1


def test_a_step_that_does_nothing_changes_nothing(sampler_with):
    values = {"temperature": 0.7, "repetition_penalty": 1.2, "top_p": 0.9, "mirostat": 2}
    mine = sampler_with(lambda logits, history: None, ["temperature", "mine"], **values)
    plain = Sampler(Knobs(order=["temperature"], seed=0, **values), 5)
    assert [mine.sample(LOGITS) for _ in range(50)] == [plain.sample(LOGITS) for _ in range(50)]


def test_it_sees_the_logits_so_far_and_the_history(sampler_with):
    seen = []
    sampler = sampler_with(lambda *given: seen.append(given), ["temperature", "mine"], [3, 4], temperature=0.5)
    first, _ = sampler.sample(LOGITS), sampler.sample(LOGITS)
    logits, history = seen[1]
    assert logits == pytest.approx(2 * LOGITS)
    assert (history.prompt.tolist(), history.output.tolist()) == ([3, 4], [first])


def test_it_cannot_bring_back_a_cut_token(sampler_with):
    sampler = sampler_with(lambda logits, history: np.zeros(5), banned_tokens=[0])
    assert sampler.probabilities(LOGITS).tolist() == [0, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(
    "step",
    [
        lambda logits, history: 1 / 0,
        lambda logits, history: logits[:2],
        lambda logits, history: logits * np.nan,
        lambda logits, history: logits - np.inf,
    ],
)
def test_a_failing_step_is_named(sampler_with, step):
    sampler = sampler_with(step)
    with pytest.raises(SamplingError, match="the step mine"):
        sampler.sample(LOGITS)
    assert sampler.tokens == []


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({b"a": 0.6, b"x": 0.2, b"<end>": 0.2}, {b"<end>": 1}),
        ({b"a": 0.25, b"ab": 0.3, b"x": 0.35, b"y": 0.1}, {b"ab": 0.55 / 0.9, b"x": 0.35 / 0.9}),
        ({b"a": 0.75, b"x": 0.25}, {b"a": 1}),
        ({bytes([byte]): 0.19 if byte == 65 else 0.09 for byte in range(65, 75)}, {b"A": 1}),
    ],
)
def test_infill_ends_when_unsure_and_else_keeps_confident_text(tokenizer, shares, expected):
    row = np.full(len(tokenizer), -np.inf)
    row[list(map(tokenizer.pieces.index, shares))] = np.log(list(shares.values()))
    after = Sampler(Knobs(order=["infill"]), tokenizer=tokenizer).probabilities(row)
    assert {tokenizer.pieces[token]: after[token] for token in np.flatnonzero(after)} == pytest.approx(expected)
