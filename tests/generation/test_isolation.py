"""On an engine whose logits depend on the batch, a request that names its seed still gets one text."""

import random
from dataclasses import replace
from functools import partial

import pytest

from tests.conftest import SMOL
from tests.engines import tiny
from tests.generation.conftest import together
from tests.scripted import ScriptedEngine
from trimtab import Knobs, Model, RequestError, TrimtabWarning, load
from trimtab.local.engines.probes import with_isolation_tried

TEXT = "".join(random.Random(0).choices("abcdxyz", k=100))
SEEDED = Knobs(seed=1, max_tokens=8)
EXTRAS = [{}, {"n": 3}, {"regex": "ab[a-z]cde[0-9]+"}, {"token_healing": True}, {"logprobs": 1}]
EXTRAS += [{"banned_phrases": [a + b for a in "abcdef" for b in "abcdefghijklm"]}]


@pytest.fixture
def grouped(scripted):
    return partial(scripted, None, repeatability="isolated", chunk=8)


def drawn(result):
    return [[(token.id, token.logprob) for token in choice.tokens] for choice in result.choices]


def amid_traffic(model, requests, chance):
    """Each request's tokens. All run at once, in any order, among copies that name no seed."""
    unseeded = [(prompt, knobs.replace(seed=None)) for prompt, knobs in requests]
    order = chance.sample(range(2 * len(requests)), 2 * len(requests))
    streams = {index: model.stream_complete(*[*requests, *unseeded][index]) for index in order}
    results = [streams[index].result() for index in sorted(streams)][: len(requests)]
    assert any(result.start.cached_tokens for result in results)
    return list(map(drawn, results))


@pytest.mark.parametrize("can_truncate", [True, False])
@pytest.mark.parametrize("repeatability", ["isolated", "none"])
def test_a_seed_gives_one_text_amid_any_traffic_only_in_passes_of_its_own(grouped, repeatability, can_truncate):
    chance = random.Random(5)
    requests = [(TEXT[: chance.randint(1, 40)], SEEDED.replace(**chance.choice(EXTRAS))) for _ in range(30)]
    requests += [(prompt + grouped().complete(prompt, knobs).text, SEEDED) for prompt, knobs in requests]
    alone = [drawn(grouped().complete(*request)) for request in requests]
    model = grouped(slots=3, repeatability=repeatability, draft="lookup" if can_truncate else "off")
    model.engine.can_truncate = can_truncate
    assert (amid_traffic(model, requests, chance) == alone) == (repeatability == "isolated")


def test_only_whole_chunks_of_a_seeded_prompt_serve_another(grouped):
    model = grouped()
    prompts = [(TEXT[:30], None), (TEXT[:30], 1), (TEXT[:35], 2), (TEXT[:36], None)]
    cached = [model.complete(prompt, max_tokens=1, seed=seed).start.cached_tokens for prompt, seed in prompts]
    assert cached == [0, 0, 24, 35]


def test_requests_without_a_seed_batch_freely_beside_one_with(grouped):
    model = grouped(draft="off")
    seeds = {"aa": None, "bb": 1, "cc": None}
    starts = [partial(model.stream_complete, prompt, max_tokens=3, seed=seed) for prompt, seed in seeds.items()]
    for stream in together(model, *starts):
        stream.result()
    assert [len(call.slots) for call in model.engine.calls if call.tokens] == [2, 1] * 3


@pytest.mark.parametrize("where", ["request", "preset"])
def test_a_seeded_request_gets_no_drafts_and_its_prediction_is_told_so(scripted, where):
    model = scripted(TEXT, repeatability="isolated", preset=Knobs(seed=1 if where == "preset" else None))
    with pytest.warns(TrimtabWarning, match="prediction does nothing, since on this engine drafts would change"):
        result = model.complete(">", prediction=TEXT, seed=1 if where == "request" else None)
    assert (result.text, result.choices[0].finish.drafts.drafted) == (TEXT, 0)


class SharedCache(ScriptedEngine):
    """Its logits depend on how much the other slots hold."""

    def _row(self, history):
        return super()._row(history) + 1e-3 * sum(map(len, self.cache))


@pytest.mark.parametrize(
    ("kind", "slots", "verdict"),
    [(ScriptedEngine, 2, "isolated"), (SharedCache, 2, "none"), (SharedCache, 1, "isolated")],
)
def test_whether_isolation_is_enough_is_tried(kind, slots, verdict):
    engine = kind(None, slots=slots, repeatability="none")
    assert with_isolation_tried(engine, 20, "use one slot").repeatability == verdict
    assert not any(engine.cache)


def test_where_it_is_not_enough_a_seeded_request_is_told():
    engine = ScriptedEngine()
    engine.runtime = replace(engine.runtime, repeatability="none", why_unrepeatable="of the weather")
    with Model(engine, "scripted", strict=True) as model:
        assert model.complete(">").text == "Hello there"
        with pytest.raises(RequestError, match="seed may not give the same text again, since of the weather"):
            model.complete(">", seed=1)


@pytest.mark.parametrize("name", ["tiny", pytest.param(SMOL, marks=pytest.mark.sweep)])
def test_transformers_in_bfloat16_under_mixed_load(tmp_path, name):
    source = tiny.write_llama(tmp_path / "tiny") if name == "tiny" else name
    opened = partial(load, source, engine="transformers", dtype="bfloat16", context=320, threads=1)
    chance = random.Random(3)
    text = tiny.tokens(280)
    knobs = SEEDED.replace(logprobs=0, ignore_eos=True)
    requests = [(text[: chance.randint(100, 280)], knobs.replace(seed=seed, n=1 + seed % 2)) for seed in range(8)]
    with opened() as model:
        assert model.runtime.repeatability == "isolated"
        crowded = amid_traffic(model, requests, chance)
    for request, tokens in zip(requests, crowded, strict=True):
        with opened(slots=1) as empty:
            assert drawn(empty.complete(*request)) == tokens
    with opened(repeatable=False) as model:
        assert amid_traffic(model, requests, chance) != crowded
