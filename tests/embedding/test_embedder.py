import json

import gguf
import numpy as np
import pytest
from gguf import PoolingType

from tests.conftest import SMOL
from tests.embedding.reference import MINILM, TEXTS, VECTORS
from tests.embedding.variants import modules
from tests.engines import tiny
from trimtab import ModelError, RequestError, UnavailableError, load, load_embedder
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.server.limits import Limits
from trimtab.server.opening import local_backend
from trimtab.server.specs import ModelSpec

EXPECTED = np.load(VECTORS)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"engine": "transformers"}, 1e-6),
        ({"engine": "transformers", "repeatable": False}, 1e-6),
        ({"engine": "llamacpp"}, 1e-3),  # Half-precision weights, and an approximate GELU.
        ({"engine": "llamacpp", "repeatable": False}, 1e-3),
    ],
)
def test_the_vectors_are_those_of_sentence_transformers(options, tolerance):
    with load_embedder(MINILM, threads=1, **options) as embedder:
        assert (embedder.context, embedder.dimensions) == (256, 384)
        np.testing.assert_allclose(embedder.embed(TEXTS, truncate=True), EXPECTED, atol=tolerance)


def test_a_gguf_file_embeds_with_its_own_vocabulary(minilm):
    with load_embedder(minilm.engine.info.files[0], threads=1, context=256) as embedder:
        np.testing.assert_allclose(embedder.embed(TEXTS, truncate=True), EXPECTED, atol=1e-3)
        assert embedder.engine.tokenize("a [SEP] b") == minilm.engine.tokenize("a [SEP] b")


def test_a_decoder_that_pools_its_last_token_agrees_on_both_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))
    folder = tiny.write_llama(tmp_path / "decoder")
    add_name = gguf.GGUFWriter.add_name
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_name", lambda self, name: add_name(self, name) or self.add_pooling_type(PoolingType.LAST)
    )
    [file] = gguf_for(str(folder), "float32")
    (folder / "modules.json").write_text(json.dumps(modules("Normalize")))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    texts = ["the rain in the north", "hills", "the rain falls"]
    with load_embedder(folder, threads=1, repeatable=False) as embedder:
        assert embedder.engine.name == "transformers"
        expected = embedder.embed(texts)
    for repeatable in (True, False):
        with load_embedder(file, threads=1, repeatable=repeatable) as embedder:
            np.testing.assert_allclose(embedder.embed(texts), expected, atol=2e-3)
    with local_backend(ModelSpec("e", str(file), {"threads": 1}), None, limits=Limits()) as backend:
        assert backend.served.dimensions == 64


def test_a_vector_is_the_same_to_the_bit_in_any_list(minilm):
    assert minilm.engine.name == "llamacpp"
    assert np.array_equal(minilm.embed(TEXTS[:3])[1], minilm.embed(TEXTS[1]))
    assert minilm.embed([]).shape == (0, 384)


def test_fewer_dimensions_are_the_first_and_still_a_unit_vector(minilm):
    first = minilm.embed(TEXTS[0])[:32]
    np.testing.assert_allclose(minilm.embed(TEXTS[0], dimensions=32), first / np.linalg.norm(first), atol=1e-6)


def test_half_an_emoji_is_a_question_mark(minilm):
    assert np.array_equal(minilm.embed("a \ud83d"), minilm.embed("a ?"))


def test_a_text_is_measured_in_tokens_however_many_characters_it_has(minilm):
    assert np.array_equal(minilm.embed("cat" + " " * 300_000 + "dog"), minilm.embed("cat dog"))
    with pytest.raises(RequestError, match="has more than 256 tokens"):
        minilm.embed("rain " * 300_000)
    assert np.array_equal(minilm.embed("rain " * 300_000, truncate=True), minilm.embed("rain " * 254))


def test_an_embedder_that_is_loaded_to_cut_does_so_unless_told_not_to():
    with load_embedder(MINILM, threads=1, truncate=True) as embedder:
        np.testing.assert_allclose(embedder.embed(TEXTS[-1]), EXPECTED[-1], atol=1e-3)
        with pytest.raises(RequestError, match="482 tokens"):
            embedder.embed(TEXTS[-1], truncate=False)


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (["a", TEXTS[-1]], {}, r"texts\[1\] has 482 tokens.* 256 tokens"),
        (["a", 5], {}, r"texts\[1\]=5"),
        (None, {}, "must be a string or a list"),
        ("a", {"dimensions": 385}, "from 1 to 384"),
        ("a", {"truncate": "false"}, "must be true or false"),
        ("a", {"prompt_name": "topic"}, "one of this model's prompts: query, document"),
    ],
)
def test_bad_input_is_named(minilm, texts, options, words):
    with pytest.raises(RequestError, match=words):
        minilm.embed(texts, **options)


def test_a_closed_embedder_says_so():
    with load_embedder(MINILM, threads=1) as embedder:
        pass
    with pytest.raises(UnavailableError):
        embedder.embed("a")


def test_each_kind_of_model_is_refused_as_the_other(minilm):
    for source in (MINILM, minilm.engine.info.files[0]):
        with pytest.raises(ModelError, match="use load_embedder"):
            load(source, threads=1)
    with pytest.raises(ModelError, match="not an embedding model"):
        load_embedder(SMOL, threads=1)
