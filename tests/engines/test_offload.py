"""The real llama.cpp on stand-in cards: it offloads real layers to them, and runs out of their memory."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import numpy as np
import pytest

import trimtab
from tests.engines import tiny
from tests.engines.cards import StandInCard, plug_in
from tests.engines.groupings import prefilled
from tests.pictures.tiny import write_seeing
from tests.serving import serve
from trimtab import RequestError
from trimtab.core.models import ModelInfo
from trimtab.errors import NoRoomError
from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.costs import ON_CPU, ON_GPU
from trimtab.local.engines.llamacpp import offload
from trimtab.local.engines.llamacpp.context import Context
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.needs import language_need
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.fingerprint import engine_setup
from trimtab.server.limits import Limits
from trimtab.server.models_file import read_models_file
from trimtab.server.opening import local_models
from trimtab.server.specs import ModelSpec

MIB = 2**20
LAYERS = 8 + 1
TRAINED = 32_768
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def cards(monkeypatch):
    """Plugs in a card of each size, in MiB. With no margin, a byte that the fit forgets makes the load fail."""
    monkeypatch.setattr(offload, "MARGIN", 0)
    with ExitStack() as stack:

        def plug(*sizes, hidden=0):
            made = [StandInCard(f"Card {number}", int(size * MIB), hidden * MIB) for number, size in enumerate(sizes)]
            stack.callback(plug_in(made))
            return made

        yield plug


@pytest.fixture
def model(tmp_path, import_cache):
    """A token takes 1 KiB of cache, and a layer 72 KiB of weights."""
    folder = tiny.write_llama(tmp_path / "deep", num_hidden_layers=LAYERS - 1, max_position_embeddings=TRAINED)
    return gguf_for(str(folder), "float16")[0]


@pytest.fixture
def fitted(opened):
    return lambda model, **options: opened(model, **{"context": None, "repeatable": False} | options)


def test_a_large_card_takes_every_layer_and_a_context_for_each_slot(cards, model, fitted):
    [card] = cards(1000)
    engine = fitted(model)
    assert (engine.runtime.cpu_layers, engine.context, engine.cells, engine.costs) == (0, TRAINED, 4 * TRAINED, ON_GPU)
    assert card.used > engine.cells * 1024
    engine.close()
    assert card.used == 0


def test_the_context_gives_way_first_and_then_the_layers(cards, model, fitted):
    [card] = cards(1)
    layers_left, contexts = [], []
    for size in (60, 30, 20, 17, 15, 13):
        card.size = size * MIB
        with closing(fitted(model)) as engine:
            prefilled(engine, tiny.tokens(engine.chunk))
            assert card.used > 0.7 * card.size
            layers_left.append(engine.runtime.cpu_layers)
            contexts.append(engine.context)
    assert TRAINED > contexts[0] > contexts[1] > 8192
    assert contexts[2:] == [8192] * 4
    assert 0 == layers_left[2] < layers_left[3] < layers_left[4] < layers_left[5]


@pytest.mark.parametrize("sizes", [(15,), (11, 11)])
def test_one_more_layer_would_not_have_fitted(cards, model, fitted, sizes):
    cards(*sizes)
    with closing(fitted(model)) as engine:
        assert 0 < engine.runtime.cpu_layers < LAYERS
        assert len(engine.runtime.cards) == len(sizes)
        assert engine.costs == ON_CPU
    with pytest.raises(NoRoomError):
        fitted(model, gpu_layers=LAYERS - engine.runtime.cpu_layers + 1)


@pytest.mark.parametrize("architecture", ["gemma2", "mamba", "lfm2", "llama"])
def test_windows_states_and_experts_fit_a_card_of_any_size(cards, tmp_path, fitted, architecture):
    path = tiny.write_gguf(tmp_path, architecture)
    [card] = cards(1)
    layers_left = set()
    for size in np.geomspace(0.5, 64, 8):
        card.size = int(size * MIB)
        with closing(fitted(path)) as engine:
            assert np.isfinite(prefilled(engine, tiny.tokens(8))).all()
            layers_left.add(engine.runtime.cpu_layers if engine.runtime.cards else None)
    assert {0, None} <= layers_left


def test_the_logits_are_right_wherever_the_layers_are(cards, model, opened):
    cards(100, 50)
    text = tiny.tokens(20)
    expected = prefilled(opened(model, device="cpu"), text)
    for options, names, cpu_layers in [
        ({}, ("Card 0", "Card 1"), 0),
        ({"gpu_layers": 3}, ("Card 0", "Card 1"), LAYERS - 3),
        ({"gpu_layers": 99, "device": "cuda:1"}, ("Card 1",), 0),
        ({"gpu_layers": 0}, (), 0),
    ]:
        with closing(opened(model, **options)) as engine:
            assert (engine.runtime.cards, engine.runtime.cpu_layers) == (names, cpu_layers)
            np.testing.assert_array_equal(prefilled(engine, text), expected)


def test_what_stays_on_the_cpu_is_in_the_hosts_account(cards, tmp_path, import_cache, fitted):
    model = tiny.write_llama(tmp_path / "wide", num_hidden_layers=8, max_position_embeddings=1024, **tiny.WIDE)
    cards(1000)

    def claimed(gpu_layers):
        before = ACCOUNT.claimed
        with closing(fitted(model, dtype="float16", slots=1, gpu_layers=gpu_layers)):
            return ACCOUNT.claimed - before

    weights, cache = 2 * 256 * (2 * 256 + 2 * 128 + 3 * 512), 1024 * 512  # Of one layer.
    assert claimed(2) - claimed(6) == pytest.approx(4 * (weights + cache), rel=0.05)


def test_a_server_plans_for_a_model_as_if_the_cards_were_empty(cards, model, fitted):
    cards(20)
    alone = language_need(str(model), EngineOptions())
    fitted(model)
    assert language_need(str(model), EngineOptions()) == alone


def test_models_of_one_server_share_a_card(cards, model, fitted):
    cards(60)
    with ACCOUNT.shared_among(2):
        first, second = fitted(model), fitted(model)
    assert (first.context, first.runtime) == (second.context, second.runtime)


def test_an_idle_model_gives_up_a_card_that_another_needs(cards, model):
    def sizes_after_asking(name):
        http.post("/v1/completions", json={"model": name, "prompt": "x", "max_tokens": 1}).raise_for_status()
        return {entry["name"]: entry["size_vram"] / entry["size"] for entry in http.get("/api/ps").json()["models"]}

    [card] = cards(25)
    specs = [ModelSpec(name, str(model), {"threads": 1, "repeatable": False}) for name in "ab"]
    specs.append(ModelSpec("part", str(model), specs[0].options | {"gpu_layers": 3}))
    with (
        local_models(specs, 3, None, Limits()) as pool,
        serve(pool) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        assert [sizes_after_asking(name) for name in "ab"] == [{"a": 1}, {"b": 1}]
        card.size *= 3
        assert sizes_after_asking("a") == {"a": 1, "b": 1}
        assert sizes_after_asking("part")["part"] == pytest.approx(3 / LAYERS, rel=1e-4)


@pytest.mark.parametrize(("sizes", "device"), [((2000, 2000), "cuda:1"), ((0.01, 2000), "auto")])
def test_a_projector_keeps_off_a_card_that_is_full_or_was_not_named(cards, tmp_path, fitted, sizes, device):
    path = write_seeing(tmp_path)
    first, second = cards(*sizes)
    with closing(fitted(path, device=device, projector="off")):
        without = second.used
    assert fitted(path, device=device).vision
    assert (first.used, second.used > without) == (0, True)


def test_a_full_card_is_left_alone_unless_it_was_named(cards, model, fitted, caplog):
    cards(0.01)
    assert fitted(model).runtime.device == "cpu"
    assert "too little memory free for any layer" in caplog.text
    with pytest.raises(NoRoomError, match="device='cuda' has too little memory"):
        fitted(model, device="cuda")
    with pytest.raises(RequestError, match="last GPU is number 0"):
        fitted(model, device="cuda:1")


@pytest.mark.parametrize(("hidden", "what"), [(100, "the weights of deep"), (98, "a cache of")])
def test_a_lack_of_memory_is_called_that(cards, model, fitted, hidden, what):
    [card] = cards(100, hidden=hidden)
    before = ACCOUNT.claimed
    with pytest.raises(NoRoomError, match=f"too little memory for {what}.*Card 0.*fewer --gpu-layers") as caught:
        fitted(model)
    assert "damaged" not in str(caught.value)
    assert (card.used, ACCOUNT.claimed) == (0, before)


def test_the_fingerprint_names_the_cards_and_is_as_ever_without_one(cards, model, opened):
    def setup(**options):
        engine = opened(model, **options)
        return engine_setup(engine.info, engine.runtime, 64)

    without = setup()
    assert without.keys() == {"weights", "quantization", "engine", "trimtab", "device", "context"}
    cards(100)
    assert setup(device="cpu") == without
    assert setup(gpu_layers=2).items() >= {"device": "gpu", "gpu": "Card 0", "cpu_layers": LAYERS - 2}.items()


def test_a_whole_model_runs_on_a_card(cards, model):
    cards(100)
    with trimtab.load(model, gpu_layers=7, context=1024, threads=1) as loaded:
        assert str(loaded.runtime).startswith(
            "llamacpp (gpu, Card 0, 2 of its layers on the CPU, F16): batch-invariant"
        )
        assert loaded.complete("the rain", trimtab.Knobs(max_tokens=4, ignore_eos=True)).output_tokens == 4


def test_seeded_texts_written_beside_a_cards_passes_are_the_cpus(cards, model):
    def texts(device):
        def text(seed):
            knobs = trimtab.Knobs(seed=seed, max_tokens=20 + 3 * seed, ignore_eos=True, stop=["the rain"])
            return loaded.complete("the rain falls " * (1 + seed), knobs).text

        with trimtab.load(model, device=device, context=1024, threads=1) as loaded, ThreadPoolExecutor(8) as pool:
            assert loaded.runtime.cards == (("Card 0",) if device == "cuda" else ())
            assert loaded.runtime.cpu_layers == 0
            return list(pool.map(text, range(8)))

    cards(100)
    on_cpu = texts("cpu")
    assert len(set(on_cpu)) == 8
    assert texts("cuda") == on_cpu


def test_a_window_keeps_its_checkpoints_through_a_cards_unscheduled_passes(cards, tmp_path):
    def checkpoint_and_tokens(device):
        with trimtab.load(path, device=device, context=1024, threads=1, draft="off") as loaded:
            knobs = trimtab.Knobs(seed=0, max_tokens=40, ignore_eos=True)
            tokens = loaded.complete(tiny.tokens(500), knobs).tokens
            return loaded.engine.checkpoint_within(0, 600), tokens

    path = tiny.write_gguf(tmp_path, "gemma2")
    cards(100)
    assert checkpoint_and_tokens("cuda") == (512, checkpoint_and_tokens("cpu")[1])


def test_a_models_file_names_the_layers(cards, model, tmp_path):
    cards(100)
    (tmp_path / "models.toml").write_text(f'[models.deep]\nmodel = "{model}"\ngpu_layers = 4\n')
    [spec] = read_models_file(tmp_path / "models.toml", strict=True)
    assert sum(offload.fit([model], spec.engine_options(), reserved=0).placement.values()) == 4


def test_transformers_sizes_its_context_to_the_card_and_names_it(model, tmp_path, monkeypatch):
    """PyTorch has no stand-in, so only its answers are given."""
    import torch

    from trimtab.local.engines.transformers import loading, sizing

    device = torch.device("cuda:0")
    contexts = []
    for free in (100, 1024, 80 * 1024):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free * MIB, 80 * 1024 * MIB))
        contexts.append(sizing.context_on_gpu(tmp_path / "deep", EngineOptions(), device))
    assert contexts == [8192, 16_384, TRAINED]
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card 0")
    assert loading.runtime_on(device, ModelInfo()).cards == ("Card 0",)
    with pytest.raises(RequestError, match="all layers on the GPU or none"):
        loading.load_network(tmp_path / "deep", None, device, EngineOptions(gpu_layers=3))


def test_an_embedder_is_fitted_too(cards):
    cards(20)
    with trimtab.load_embedder(MINILM, threads=1) as on_card, trimtab.load_embedder(MINILM, device="cpu") as on_cpu:
        assert on_card.setup["cpu_layers"] > 0
        np.testing.assert_allclose(on_card.embed(["A kitten naps."]), on_cpu.embed(["A kitten naps."]), atol=1e-3)


def tokens_in(runs):
    return sum(len(run.tokens) for run in runs)


KERNELS = {
    "for a lone token": lambda runs: tokens_in(runs) == 1,
    "for 17 to 24 tokens": lambda runs: 17 <= tokens_in(runs) <= 24,
    "from 25 tokens": lambda runs: tokens_in(runs) >= 25,
    "for a lone token past 256 keys": lambda runs: tokens_in(runs) == 1 and 256 <= runs[0].start < 512,
    "for a lone token past 512 keys": lambda runs: tokens_in(runs) == 1 and runs[0].start >= 512,
    "for every slot at once": lambda runs: len(runs) == 4,
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_one_kernel_that_differs_by_a_bit_is_found(cards, checkpoint, opened, monkeypatch, kernel):
    def evaluate(context, runs, plain=Context.evaluate):
        results = plain(context, runs)
        if KERNELS[kernel](runs):
            results[0].view(np.int32)[-1, -1] ^= 1
        return results

    cards(100)
    monkeypatch.setattr(Context, "evaluate", evaluate)
    assert opened(checkpoint, context=1024).runtime.repeatability == "isolated"


def test_a_card_is_not_trusted_on_a_context_too_short_to_try_it(cards, checkpoint, opened):
    cards(100)
    assert opened(checkpoint, context=512).runtime.repeatability == "isolated"


def test_layers_for_a_gpu_that_is_not_there_get_a_warning(checkpoint, opened, caplog):
    assert opened(checkpoint, gpu_layers=20).runtime.device == "cpu"
    assert "gpu_layers has no effect" in caplog.text
