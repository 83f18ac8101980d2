"""What the penalties see, and taking tokens back."""

import copy
import pickle

import numpy as np
import pytest

from tests.sampling.cases import random_knobs, random_prompt, random_row
from trimtab import KnobError, Knobs, Sampler, TrimtabWarning
from trimtab.sampling.breakers import Breakers, BreakerTracker

DRY = {"dry_multiplier": 1, "dry_base": 2}


def changes(values, prompt=(), output=(), logit=2.0, tokenizer=None):
    """What the knobs add to each logit of a level row whose last token they leave alone."""
    size = len(tokenizer) if tokenizer else 10
    sampler = Sampler(Knobs(**values), size, prompt, tokenizer=tokenizer)
    for token in output:
        sampler.accept(token)
    with np.errstate(divide="ignore"):
        logs = np.log(sampler.probabilities(np.full(size, logit)))
    return {token: change for token, change in enumerate(np.round(logs - logs[-1], 4).tolist()) if change}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"repetition_penalty": 2}, {0: -1, 1: -1, 2: -1}),
        ({"repetition_penalty": 2, "penalize_prompt": False}, {1: -1, 2: -1}),
        ({"repetition_penalty": 2, "penalty_window": 2}, {2: -1}),
        ({"repetition_penalty": 2, "penalty_window": 4}, {1: -1, 2: -1}),
        ({"frequency_penalty": 0.5}, {1: -0.5, 2: -1}),
        ({"frequency_penalty": 0.5, "count_prompt": True}, {0: -0.5, 1: -1, 2: -1}),
        ({"frequency_penalty": 0.5, "count_prompt": True, "penalty_window": 4}, {1: -1, 2: -1}),
        ({"presence_penalty": -0.5}, {1: 0.5, 2: 0.5}),
        ({"logit_bias": {0: 2}, "repetition_penalty": 2, "presence_penalty": 1}, {1: -2, 2: -2}),
        ({"logit_bias": {0: 2}, "repetition_penalty": 2, "order": ["repetition"]}, {0: 1, 1: -1, 2: -1}),
        (
            {"logit_bias": {2: 5}, "repetition_penalty": 2, "presence_penalty": 1, "protected_tokens": [2]},
            {0: -1, 1: -2},
        ),
        ({"banned_tokens": [2], "protected_tokens": [2]}, {2: -np.inf}),
        ({"no_repeat_ngram_size": 1, "penalize_prompt": False}, {1: -np.inf, 2: -np.inf}),
        ({"no_repeat_ngram_size": 2}, {2: -np.inf}),
        ({"no_repeat_ngram_size": 3}, {}),
        ({"min_output_tokens": 4, "stop_token_ids": [7]}, {7: -np.inf}),
        ({"min_output_tokens": 3, "stop_token_ids": [7]}, {}),
    ],
    ids=str,
)
def test_scopes_and_windows(values, expected):
    assert changes(values, prompt=[0, 1], output=[1, 2, 2]) == expected


def test_repetition_multiplies_a_negative_logit():
    assert changes({"repetition_penalty": 2}, [0, 0], logit=-3.0) == {0: -3}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, {4: -2, 5: -1}),
        ({"dry_allowed_length": 3}, {4: -1}),
        ({"dry_penalty_last_n": 6}, {5: -1}),
        ({"dry_sequence_breakers": [[1]]}, {4: -1, 5: -1}),
        ({"dry_sequence_breakers": [[1, 2]]}, {}),
        ({"dry_sequence_breakers": [[4]]}, {5: -1}),
        ({"protected_tokens": [5]}, {4: -2}),
        ({"penalize_prompt": False}, {}),
    ],
    ids=str,
)
def test_dry_grows_with_the_run(values, expected):
    assert changes({**DRY, "dry_sequence_breakers": [], **values}, [1, 2, 3, 4, 2, 3, 5], [1, 2, 3]) == expected


@pytest.mark.parametrize("pieces", [[b"a", b"b"], [b"ab"], [b"abc"]])
def test_a_text_breaker_counts_however_it_is_tokenized(tokenizer, pieces):
    run = [*b"zz", *map(tokenizer.pieces.index, pieces), *b"xy"]
    values = {**DRY, "dry_sequence_breakers": ["ab"]}
    assert changes(values, [*run, 33], run, tokenizer=tokenizer) == {33: -1}


def test_text_breakers_need_a_tokenizer():
    with pytest.warns(TrimtabWarning, match="default breakers"):
        Sampler(Knobs(**DRY), 10)
    with pytest.raises(KnobError, match="dry_sequence_breakers"):
        Sampler(Knobs(**DRY, dry_sequence_breakers=["."]), 10)


def test_the_newline_can_be_protected(tokenizer):
    assert changes({"repetition_penalty": 2, "penalize_newline": False}, list(b"a\n"), tokenizer=tokenizer) == {97: -1}


def test_a_long_history_keeps_its_counts():
    values = {"frequency_penalty": 0.01, "penalty_window": 900}
    assert changes(values, output=[0] * 500 + [1, 2, 1] * 300) == {1: -6, 2: -3}


@pytest.mark.parametrize("seed", range(60))
def test_rewinding_leaves_no_mark(seed):
    rng = np.random.default_rng(seed)
    knobs = random_knobs(rng, 12).replace(no_repeat_ngram_size=None, allowed_tokens=None)
    prompt = random_prompt(rng, 12)
    straight, winding = Sampler(knobs, 12, prompt, end_tokens=[0]), Sampler(knobs, 12, prompt, end_tokens=[0])
    for _ in range(15):
        detour = rng.integers(4)
        for _ in range(detour):
            winding.sample(random_row(rng, "flat", 12))
        winding.rewind(detour)
        row = random_row(rng, "tied", 12)
        assert np.array_equal(winding.probabilities(row), straight.probabilities(row))
        assert winding.sample(row) == straight.sample(row)


@pytest.mark.parametrize("count", [-1, 2])
def test_only_its_own_tokens_can_be_rewound(count):
    sampler = Sampler(Knobs(), 10, prompt=[1, 2], output=[3])
    sampler.accept(4)
    with pytest.raises(ValueError, match="cannot rewind"):
        sampler.rewind(count)
    assert sampler.tokens == [3, 4]


@pytest.mark.parametrize("clone", [copy.deepcopy, copy.copy, lambda sampler: pickle.loads(pickle.dumps(sampler))])
def test_a_copy_goes_its_own_way(clone):
    row, sampler = np.linspace(0, 1, 50), Sampler(Knobs(frequency_penalty=1, mirostat=2, seed=1), 50)
    first = sampler.sample(row)
    twin = clone(sampler)
    tokens = [sampler.sample(row) for _ in range(200)]
    assert twin.tokens == [first]
    assert [twin.sample(row) for _ in range(200)] == tokens


@pytest.mark.parametrize("seed", range(20))
def test_the_last_breaker_is_found_through_draws_and_rewinds(seed, tokenizer):
    rng = np.random.default_rng(seed)
    alphabet = [*b"abcx", *map(tokenizer.pieces.index, [b"ab", b"abc"])]
    given = ("bc", "cab", "xx", (97, 120, 97))[seed % 3 :]
    tracker = BreakerTracker(Breakers(tokenizer.pieces, given))

    def ends_with_breaker(tokens):
        text = tokenizer.decode(tokens)
        last_start = len(tokenizer.decode(tokens[:-1]))
        texts = [each for each in given if isinstance(each, str)]
        return tokens[-3:] == [97, 120, 97] or any(each in text[max(last_start - len(each) + 1, 0) :] for each in texts)

    history = []
    for _ in range(40):
        del history[max(len(history) - rng.integers(3), 0) :]
        tracker.rewind(len(history))
        history += rng.choice(alphabet, rng.integers(4)).tolist()
        end = max((end for end in range(1, len(history) + 1) if ends_with_breaker(history[:end])), default=0)
        assert tracker.distance(np.array(history, np.int32)) == len(history) - end
