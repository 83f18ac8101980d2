"""Every setting of a checkpoint that changes a vector is followed as sentence-transformers does, or refused."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.embedding.reference import EVERY, MINILM, VARIANT_TEXTS, VARIANT_VECTORS
from tests.embedding.variants import MODEL, NETWORK, VARIANTS, dense, modules, pooling, write_variant
from tests.engines.conftest import hub  # noqa: F401 - a fixture.
from trimtab import ModelError, load_embedder
from trimtab.local.engines import hub as hub_client
from trimtab.local.engines.embedding.sources import checkpoint_folder

ENGINES = [(name, engine) for name, variant in VARIANTS.items() for engine in variant.engines]


@pytest.fixture(scope="module")
def imports(tmp_path_factory):
    return tmp_path_factory.mktemp("imports")


@pytest.fixture(autouse=True)
def import_cache(imports, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(imports))


def assert_is_sentence_transformers(name, source, **options):
    with load_embedder(source, threads=1, **options) as embedder, np.load(VARIANT_VECTORS) as stored:
        vectors = embedder.embed(VARIANT_TEXTS, truncate=True, **VARIANTS[name].options)
        assert vectors.shape[1] == embedder.dimensions
        tolerance = 5e-3 if embedder.engine.name == "llamacpp" else 1e-5  # Of the largest value.
        np.testing.assert_allclose(vectors[:, ::EVERY], stored[name], atol=tolerance * abs(stored[name]).max())


@pytest.mark.parametrize(("name", "engine"), ENGINES)
def test_a_checkpoints_settings_give_sentence_transformers_own_vectors(name, engine, tmp_path):
    folder = write_variant(tmp_path / "altered", VARIANTS[name].files)
    assert_is_sentence_transformers(name, folder, engine=engine)


@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_texts_that_share_a_pass_are_pooled_apart(engine, tmp_path):
    folder = write_variant(tmp_path / "altered", VARIANTS["prompt_not_pooled"].files)
    assert_is_sentence_transformers("prompt_not_pooled", folder, engine=engine, repeatable=False)


def test_fewer_dimensions_are_scaled_only_if_the_model_or_the_caller_scales(tmp_path):
    with load_embedder(write_variant(tmp_path / "altered", VARIANTS["no_normalize"].files), threads=1) as embedder:
        first = embedder.embed("Rain")[:32]
        np.testing.assert_array_equal(embedder.embed("Rain", dimensions=32), first)
        scaled = embedder.embed("Rain", dimensions=32, normalize=True)
        np.testing.assert_allclose(scaled, first / np.linalg.norm(first), atol=1e-6)


def test_the_fingerprint_covers_the_recipe(tmp_path):
    setups = []
    for name in ("default_prompt", "no_normalize"):
        with load_embedder(write_variant(tmp_path / name / "altered", VARIANTS[name].files), threads=1) as embedder:
            setups.append(embedder.setup)
    assert [part for part in setups[0] if setups[0][part] != setups[1][part]] == ["recipe"]


@pytest.fixture
def layered(tmp_path):
    return write_variant(tmp_path / "altered", VARIANTS["layers"].files)


def test_the_modules_files_are_fetched_though_the_network_is_already_cached(layered, hub):  # noqa: F811
    hub.repos["owner/altered"] = layered
    hub_client.download("owner/altered", ["config.json", "tokenizer.json", "model.safetensors"])
    assert_is_sentence_transformers("layers", "owner/altered")
    requests = hub.requests
    assert_is_sentence_transformers("layers", "owner/altered")
    assert hub.requests == requests


def with_dense(activation="Tanh", inputs=384, **settings):
    return {"modules.json": modules("Dense")} | dense(2, inputs, 8, activation, **settings)


@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
@pytest.mark.parametrize(
    ("files", "words"),
    [
        (pooling(pooling_mode="median"), "asks for the pooling median"),
        (pooling(pooling_mode_median_tokens=True), "sets pooling_mode_median_tokens"),
        ({"modules.json": modules("CNN")}, "has the modules Transformer, Pooling, CNN"),
        ({"modules.json": [{"type": "own.Transformer", "path": ""}, modules()[1]]}, "modules own.Transformer"),
        ({"modules.json": [modules()[0], modules()[1] | {"path": "../other"}]}, "outside the checkpoint"),
        (with_dense("Softmax"), "activation torch.nn.Softmax"),
        (with_dense(module_input_name="token_embeddings"), "sets module_input_name"),
        (with_dense(inputs=100), "do not fit its vectors of 384"),
        ({NETWORK: {"config_args": {"num_hidden_layers": 3}}}, "sets config_args"),
        ({NETWORK: {"processor_kwargs": {"do_lower_case": False}}}, "sets do_lower_case"),
        ({NETWORK: {"processing_kwargs": {"text": {"max_length": 8}}}}, "sets processing_kwargs"),
        ({NETWORK: {"modality_config": {"message": {"method": "forward"}}}}, "sets modality_config"),
        ({MODEL: {"default_prompt_name": "absent"}}, "no such prompt"),
        ({MODEL: {"truncate_dim": "64"}}, "positive integer"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "describes a SparseEncoder"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(tmp_path, engine, files, words):
    with pytest.raises(ModelError, match=words):
        load_embedder(write_variant(tmp_path / "altered", files), engine=engine, threads=1)


def test_a_missing_tensor_is_not_filled_with_random_numbers(tmp_path):
    tensors = load_file(checkpoint_folder(MINILM) / "model.safetensors")
    del tensors["encoder.layer.3.output.dense.weight"]
    with pytest.raises(ModelError, match="lacks 1 of its model's tensors"):
        load_embedder(write_variant(tmp_path, {"model.safetensors": tensors}), engine="transformers", threads=1)
