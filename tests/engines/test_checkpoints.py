"""Models whose cache cannot simply be cut back: recurrent, hybrid, and with a sliding window."""

import logging
import random
import re
from itertools import pairwise

import numpy as np
import pytest

from tests.engines import tiny
from trimtab import Knobs, load
from trimtab.local.engines import cache_checkpoints
from trimtab.local.engines.cache_checkpoints import Checkpoint, Checkpoints

KNOBS = Knobs(seed=3, max_tokens=12, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module", params=["mamba", "lfm2", "gemma2"])
def model(request, tmp_path_factory):
    path = tiny.write_gguf(tmp_path_factory.mktemp("tiny"), request.param)
    with load(path, context=1024, slots=3, threads=1) as loaded:
        yield loaded


def drawn(result):
    return [[(token.id, token.logprob) for token in choice.tokens] for choice in result.choices]


def uncached(model, prompt, knobs=KNOBS):
    """A prompt that is scored is evaluated from its start."""
    return drawn(model.complete(prompt, knobs, echo=True))


def test_a_chat_reuses_all_but_the_end_of_its_last_prompt(model):
    history, asked = tiny.tokens(30, seed=1), []
    for turn in range(5):
        history += tiny.tokens(150, seed=10 + turn)
        prompt = [*history, 7, 7, 7]  # As a template opens a reply in a way that later turns do not repeat.
        asked.append((prompt, model.complete(prompt, KNOBS)))
    for (before, _), (_, result) in pairwise(asked):
        assert result.start.cached_tokens >= len(before) - 16
    assert [drawn(result) for _, result in asked] == [uncached(model, prompt) for prompt, _ in asked]


def test_prompts_learn_where_they_branch_off(model):
    system = tiny.tokens(300, seed=2)
    results = [model.complete(system + tiny.tokens(400, seed), KNOBS) for seed in (20, 21, 22)]
    assert results[2].start.cached_tokens == len(system)
    assert drawn(results[2]) == uncached(model, system + tiny.tokens(400, 22))


def test_a_banned_phrase_rewinds(model):
    prompt = tiny.tokens(600, seed=3)
    letters = [model.tokenizer.find(letter) for letter in "abc"]
    knobs = KNOBS.replace(allowed_tokens=letters, banned_phrases=["aba", "cc", "bcab"], max_tokens=40)
    result = model.complete(prompt, knobs)
    assert len(result.text) == 40
    assert not any(phrase in result.text for phrase in knobs.banned_phrases)
    # What it drew after rewinding is what follows from the text that it kept.
    scored = model.complete(prompt + [token.id for token in result.tokens], KNOBS, echo=True).start.prompt[-40:]
    np.testing.assert_allclose([t.logprob for t in result.tokens], [t.logprob for t in scored], atol=0.02)


def test_a_seed_gives_the_same_text_amid_prompts_that_share_their_starts(model):
    chance, text = random.Random(0), tiny.tokens(900, seed=4)
    prompts = [text[: chance.randint(1, 900)] + tiny.tokens(chance.randint(1, 40), seed) for seed in range(16)]
    knobs = KNOBS.replace(n=2)
    streams = [model.stream_complete(prompt, knobs) for prompt in prompts]
    results = [stream.result() for stream in streams]
    assert sum(result.start.cached_tokens for result in results) > 0
    assert list(map(drawn, results)) == [uncached(model, prompt, knobs) for prompt in prompts]


def test_a_sliding_window_is_given_little_more_memory_than_its_size(tmp_path, opened, caplog):
    caplog.set_level(logging.DEBUG, "trimtab")
    opened(tiny.write_gguf(tmp_path, "gemma2"), context=1024, slots=4, repeatable=False)
    assert re.findall(r"KV cache, size = (\d+) cells", caplog.text)[-2:] == ["4096", "512"]  # 32 windows and a pass.


@pytest.mark.parametrize(("size", "kept"), [(1, 8), (100, 4), (1000, 2)])
def test_checkpoints_are_bounded_and_spread_out(monkeypatch, size, kept):
    monkeypatch.setattr(cache_checkpoints, "MOST_BYTES", 800)
    saved, lengths = Checkpoints(slots=2), []
    for length in range(100, 10_001, 100):
        saved.add(0, Checkpoint(length, np.zeros(size, np.uint8)))
    while latest := saved.latest(0):
        lengths.append(latest.length)
        saved.drop_after(0, latest.length - 1)
    assert (len(lengths), lengths[0]) == (kept, 10_000)
    assert kept == 2 or lengths[-1] < 9000
