"""One pool of cache for all requests: idle conversations keep their prefixes, and a full pool changes no text."""

import random

import pytest

from tests.engines import tiny
from tests.generation.conftest import together
from trimtab import Knobs, load
from trimtab.local.engines.llamacpp import sizing
from trimtab.local.scheduler import Scheduler

ARCHITECTURES = ["llama", "gemma2", "mamba", "lfm2"]


@pytest.fixture
def pauses(monkeypatch):
    """How many tasks were paused, at each step."""
    counts, share = [], Scheduler._share_the_pool

    def counting(scheduler):
        active = share(scheduler)
        counts.append(len(scheduler.running) - len(active))
        return active

    monkeypatch.setattr(Scheduler, "_share_the_pool", counting)
    return counts


def drawn(result):
    scored = [token.logprob for token in result.start.prompt]
    return scored, [[(token.id, token.logprob) for token in choice.tokens] for choice in result.choices]


def requests_of(seed, context):
    """Each may fill the context. They share preambles, and some take tokens back, score, or have choices."""
    chooser = random.Random(seed)
    preambles = [[chooser.randrange(65, 91) for _ in range(context // 3)] for _ in range(2)]
    for index in range(8):
        prompt = chooser.choice([[], *preambles]) + [chooser.randrange(65, 91) for _ in range(chooser.randint(1, 60))]
        more = chooser.choice([{}, {}, {"n": 2}, {"banned_phrases": ["a", "eb"]}, {"echo": True}])
        yield prompt, {"seed": index, "logprobs": 0, "ignore_eos": True} | more


def assert_as_alone(crowded, alone, requests):
    streams = [crowded.stream_complete(prompt, **knobs) for prompt, knobs in requests]
    for stream, (prompt, knobs) in zip(streams, requests, strict=True):
        result = stream.result()
        assert result.start.cached_tokens < len(prompt)
        assert drawn(result) == drawn(alone.complete(prompt, **knobs))


@pytest.mark.parametrize("seed", range(6))
def test_an_overcommitted_pool_changes_no_text(scripted, pauses, seed):
    crowded = scripted(None, context=128, cells=128, sequences=6, chunk=8)
    crowded.engine.can_truncate = seed % 3 > 0
    assert_as_alone(crowded, scripted(None, context=128), list(requests_of(seed, 128)))
    assert max(pauses) > 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nor_on_llamacpp(tmp_path, monkeypatch, pauses, architecture):
    path = tiny.write_gguf(tmp_path, architecture)
    with load(path, context=256, slots=1, threads=1) as alone:
        monkeypatch.setattr(sizing, "pool_size", lambda *_: sizing.PoolSize(context=256, sequences=6, cells=256))
        with load(path, threads=1) as crowded:
            assert_as_alone(crowded, alone, list(requests_of(architecture, 256)))
    assert max(pauses) > 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_twelve_conversations_on_four_slots_each_keep_their_prefix(tmp_path, architecture):
    knobs = Knobs(seed=1, max_tokens=6, ignore_eos=True)
    texts = [tiny.tokens(400) + tiny.tokens(30, seed=1 + index) for index in range(12)]
    with load(tiny.write_gguf(tmp_path, architecture), context=1024, threads=1) as model:
        for turn in range(3):
            for index, text in enumerate(texts):
                result = model.complete(text, knobs)
                assert not turn or result.start.cached_tokens >= len(text) - 11
                texts[index] = [*text, *(token.id for token in result.tokens), *tiny.tokens(10, seed=turn)]
        engine = model.engine
        assert engine.cells_held(range(engine.sequences)) <= 2 * 400 + 12 * 100  # The preamble is not held 12 times.


def test_the_stalest_conversation_gives_way_and_only_as_far_as_needed(scripted):
    model = scripted(None, context=128, cells=128, sequences=8, chunk=8)
    for letter in "abab":
        model.complete(letter * 50, max_tokens=1)
    model.complete("c" * 44, max_tokens=1)
    assert [model.complete(letter * 50, max_tokens=1).start.cached_tokens for letter in "ba"] == [49, 34]


def test_a_prompt_waits_for_its_cells_and_costs_a_running_reply_nothing(scripted):
    model = scripted(None, context=128, cells=128, sequences=8, chunk=8, draft="off")
    starts = [lambda letter=letter: model.stream_complete(letter * 70, max_tokens=40) for letter in "ab"]
    assert [stream.result().output_tokens for stream in together(model, *starts)] == [40, 40]
    assert model.engine.evaluated() == 140
