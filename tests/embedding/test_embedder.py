import json

import gguf
import numpy as np
import pytest
from gguf import PoolingType

from tests.conftest import SMOL
from tests.embedding.reference import MINILM, TEXTS, VECTORS
from tests.engines import tiny
from trimtab import ModelError, RequestError, UnavailableError, load, load_embedder
from trimtab.engines.embedding.recipe import checkpoint_folder
from trimtab.engines.llamacpp.sources import gguf_for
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


def test_a_decoder_that_pools_its_last_token_agrees_on_both_engines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))
    folder = tiny.write_llama(tmp_path / "decoder")
    add_name = gguf.GGUFWriter.add_name
    monkeypatch.setattr(
        gguf.GGUFWriter, "add_name", lambda self, name: add_name(self, name) or self.add_pooling_type(PoolingType.LAST)
    )
    [file] = gguf_for(str(folder), "float32")
    (folder / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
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


def test_a_markers_name_and_half_an_emoji_are_text(minilm):
    separator = minilm.engine.tokenize("")[-1]
    assert minilm.engine.tokenize("a [SEP] b").count(separator) == 1
    assert minilm.embed("a \ud83d").shape == (384,)


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        (["a", TEXTS[-1]], {}, r"texts\[1\] has 482 tokens.* 256 tokens"),
        (["a", 5], {}, r"texts\[1\]=5"),
        (None, {}, "must be a string or a list"),
        ("a", {"dimensions": 385}, "from 1 to 384"),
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


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """The checkpoint with one file replaced."""
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))

    def edit(name, content):
        source = checkpoint_folder(MINILM)
        folder = tmp_path / "edited"
        (folder / "1_Pooling").mkdir(parents=True)
        for path in filter(lambda path: path.is_file(), (*source.iterdir(), source / "1_Pooling/config.json")):
            (folder / path.relative_to(source)).symlink_to(path.resolve())
        (folder / name).unlink()
        (folder / name).write_text(json.dumps(content))
        return folder

    return edit


def test_both_engines_follow_the_checkpoints_pooling(edited):
    folder = edited("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    vectors = []
    for engine in ("llamacpp", "transformers"):
        with load_embedder(folder, engine=engine, threads=1) as embedder:
            vectors.append(embedder.embed(TEXTS[0]))
    np.testing.assert_allclose(*vectors, atol=1e-3)
    assert vectors[0] @ EXPECTED[0] < 0.9


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "asks for the pooling"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "Dense module"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(edited, name, content, words):
    with pytest.raises(ModelError, match=words):
        load_embedder(edited(name, content))
