import httpx
import numpy as np
import ollama
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.embedding.reference import EVERY, MINILM, TEXTS, VARIANT_TEXTS, VARIANT_VECTORS, VECTORS
from tests.embedding.variants import NO_NORMALIZE, PROMPTS, WITH_PROMPTS, write_variant
from tests.gateway import peers
from tests.serving import serve
from trimtab import Knobs
from trimtab.local.engines.turns import EngineThread
from trimtab.server.embedding import EmbeddingBackend
from trimtab.server.gateway import Gateway
from trimtab.server.gateway.address import KEY_VARIABLE
from trimtab.server.limits import Limits
from trimtab.server.models_file import read_models_file
from trimtab.server.opening import gateway_models, local_backend
from trimtab.server.specs import ModelSpec

SHORT, LONG = TEXTS[:3], TEXTS[-1]
WORDS = ["cat"] * 20 + ["rain"] * 300 + ["dog"] * 20  # A token each.
ROUTES = [("/v1/embeddings", "input"), ("/api/embed", "input"), ("/api/embeddings", "prompt")]


@pytest.fixture(scope="module")
def direct_url(minilm):
    with EngineThread() as thread, serve(EmbeddingBackend(minilm, thread, Limits())) as url:
        yield url


@pytest.fixture(scope="module", params=["direct", "openai", "ollama"])
def url(request, direct_url):
    """The model's own server, or a gateway before it."""
    if request.param == "direct":
        yield direct_url
    else:
        with serve(Gateway(direct_url, request.param)) as gateway_url:
            yield gateway_url


def post(url, path, **body):
    return httpx.post(url + path, json=body, trust_env=False, timeout=60)


def vector_in(reply):
    return reply.get("embedding") or (reply.get("embeddings") or [reply["data"][0]["embedding"]])[0]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 16}])
def test_openais_client_gets_the_librarys_vectors(url, minilm, options):
    """By default it asks for base64."""
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        reply = client.embeddings.create(model=MINILM, input=SHORT, **options)
    expected = minilm.embed(SHORT, dimensions=options.get("dimensions"))
    np.testing.assert_allclose([entry.embedding for entry in reply.data], expected, atol=1e-7)
    assert reply.usage.prompt_tokens == sum(len(minilm.engine.tokenize(text)) for text in SHORT)
    assert (reply.system_fingerprint[:3], getattr(reply, "warnings", [])) == ("fp_", [])


def test_ollamas_client_gets_them_too(url, minilm):
    with ollama.Client(url, trust_env=False) as client:
        np.testing.assert_allclose(client.embed(MINILM, SHORT).embeddings, minilm.embed(SHORT), atol=1e-7)
        np.testing.assert_allclose(client.embeddings(MINILM, SHORT[0]).embedding, minilm.embed(SHORT[0]), atol=1e-7)
        assert client.embed(MINILM, "").embeddings == []


def test_more_texts_than_go_upstream_at_once_keep_their_order(url, minilm):
    texts = list(map(str, range(130)))
    vectors = post(url, "/api/embed", input=texts).json()["embeddings"]
    np.testing.assert_allclose(vectors[127:], minilm.embed(texts[127:]), atol=1e-7)


@pytest.mark.parametrize(("path", "field"), ROUTES)
def test_a_text_past_the_context_is_refused_unless_it_may_be_cut(url, path, field):
    for options in ({}, {"truncate": False}, {"truncate": "NONE"}):
        refused = post(url, path, **{field: LONG}, **options)
        assert (refused.status_code, "maximum context length is 256" in refused.text) == (400, True)
    assert post(url, "/v1/embeddings", input=LONG).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(("path", "field"), ROUTES)
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"truncate": True}, slice(254)),
        ({"truncation": True}, slice(254)),
        ({"truncate": "END"}, slice(254)),
        ({"truncate_prompt_tokens": -1}, slice(254)),
        ({"truncate_prompt_tokens": 10, "truncate": True}, slice(8)),
        ({"truncate": "START"}, slice(-254, None)),
        ({"truncate": True, "truncation_direction": "Left"}, slice(-254, None)),
        ({"truncate_prompt_tokens": 10, "truncation_side": "left"}, slice(-8, None)),
    ],
)
def test_a_text_is_cut_where_the_request_says(direct_url, minilm, path, field, options, kept):
    reply = post(direct_url, path, **{field: " ".join(WORDS)}, **options).json()
    assert (vector_in(reply), reply.get("warnings")) == (minilm.embed(" ".join(WORDS[kept])).tolist(), None)


def test_the_count_is_of_the_tokens_that_were_embedded(direct_url):
    assert post(direct_url, "/api/embed", input=LONG, truncate=True).json()["prompt_eval_count"] == 256
    reply = post(direct_url, "/api/embed", input=[LONG, "Rain"], truncate=True, options={"num_ctx": 100})
    assert reply.json()["prompt_eval_count"] == 100 + 3


@pytest.mark.parametrize(("entry", "flag", "status"), [("true", False, 200), ("null", True, 200), ("false", True, 400)])
def test_a_models_entry_or_a_flag_may_ask_for_the_cut(tmp_path, entry, flag, status):
    (tmp_path / "models.yaml").write_text(f"models: {{e: {{model: {MINILM}, threads: 1, truncate: {entry}}}}}")
    [spec] = read_models_file(tmp_path / "models.yaml", strict=True)
    spec = spec.over({}, Knobs(), strict=True, several=False, truncate=flag)
    with local_backend(spec, None, limits=Limits()) as backend, serve(backend) as url:
        for path, field in ROUTES:
            assert post(url, path, **{field: LONG}).status_code == status
            assert post(url, path, **{field: LONG}, truncate=False).status_code == 400


def test_a_gateways_entry_may_ask_for_the_cut(direct_url):
    spec = ModelSpec(MINILM, MINILM, truncate=True)
    with gateway_models([spec], direct_url, "ollama", Limits()) as gateway, serve(gateway) as url:
        assert post(url, "/v1/embeddings", input=LONG).json()["usage"]["prompt_tokens"] == 256
        assert post(url, "/v1/embeddings", input=LONG, truncate=False).status_code == 400


@pytest.mark.parametrize("dialect", ["openai", "ollama"])
def test_a_gateway_leaves_unscaled_vectors_unscaled(tmp_path, dialect):
    spec = ModelSpec("e", str(write_variant(tmp_path, NO_NORMALIZE)), {"threads": 1, "engine": "transformers"})
    with (
        local_backend(spec, None, limits=Limits()) as backend,
        serve(backend) as upstream,
        serve(Gateway(upstream, dialect)) as url,
        np.load(VARIANT_VECTORS) as stored,
    ):
        vector = vector_in(post(url, "/v1/embeddings", input=VARIANT_TEXTS[0]).json())
        np.testing.assert_allclose(vector[::EVERY], stored["no_normalize"][0], atol=1e-5)


@pytest.fixture(scope="module")
def prompted_url(tmp_path_factory):
    folder = write_variant(tmp_path_factory.mktemp("prompted") / "altered", WITH_PROMPTS)
    spec = ModelSpec("prompted", str(folder), {"threads": 1, "engine": "transformers"}, strict=True)
    with local_backend(spec, None, limits=Limits()) as backend, serve(backend) as url:
        yield url


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({}, "query"),
        ({"prompt_name": "topic"}, "topic"),
        ({"input_type": "search_document"}, "document"),
        ({"task": "retrieval.passage"}, "document"),
    ],
)
def test_a_request_chooses_the_prompt_and_its_tokens_are_counted(prompted_url, minilm, options, prompt):
    reply = post(prompted_url, "/v1/embeddings", input="Rain", **options).json()
    np.testing.assert_allclose(vector_in(reply), minilm.embed(PROMPTS[prompt] + "Rain"), atol=1e-3)
    assert reply["usage"]["prompt_tokens"] == len(minilm.engine.tokenize(PROMPTS[prompt] + "Rain"))


@pytest.mark.parametrize("options", [{"normalize": False}, {"use_activation": False}, {"embd_normalize": -1}])
def test_a_request_may_have_the_vector_unscaled(direct_url, options):
    vector = vector_in(post(direct_url, "/v1/embeddings", input=VARIANT_TEXTS[0], **options).json())
    with np.load(VARIANT_VECTORS) as stored:
        np.testing.assert_allclose(vector[::EVERY], stored["no_normalize"][0], atol=5e-3)


def test_fields_that_change_nothing_are_served_without_a_warning(url, minilm):
    harmless = {"add_special_tokens": True, "embed_dtype": "float32", "output_dtype": "float", "normalize": True}
    reply = post(url, "/v1/embeddings", input="Rain", output_dimension=8, truncation_side="right", **harmless).json()
    np.testing.assert_allclose(vector_in(reply), minilm.embed("Rain", dimensions=8), atol=1e-7)
    assert "warnings" not in reply


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/api/embed", {"prompt": "a"}, "takes its text in input"),
        ("/api/embed", {"input": "a", "prompt": "b"}, "takes its text in input"),
        ("/api/embed", {"inptu": ["a"]}, "no text in input"),
        ("/api/embed", {"input": "a", "options": {"dimensions": 8}}, "options.dimensions"),
        ("/api/embeddings", {"input": "a"}, "takes its text in prompt"),
    ],
)
def test_a_field_in_the_wrong_place_is_a_400(url, path, body, cause):
    reply = post(url, path, **body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_ollamas_route_shows_what_the_model_does(direct_url):
    shown = post(direct_url, "/api/show", model=MINILM).json()
    assert (shown["capabilities"], shown["model_info"]["bert.embedding_length"]) == (["embedding"], 384)


def test_langchain_works_once_it_sends_text(direct_url, minilm):
    assert "check_embedding_ctx_length" in post(direct_url, "/v1/embeddings", input=[[791, 8415]]).text
    client = OpenAIEmbeddings(model=MINILM, base_url=f"{direct_url}/v1", api_key="x", check_embedding_ctx_length=False)
    np.testing.assert_array_equal(client.embed_documents(SHORT), minilm.embed(SHORT))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input=None"),
        ({"input": []}, "one or more"),
        ({"input": ["a", None]}, "input[1]"),
        ({"input": ["a"] * 2049}, "--limit-texts"),
        ({"input": "a", "dimensions": 0}, "from 1 to 384"),
        ({"input": "a", "encoding_format": "int8"}, "base64"),
        ({"input": "a", "add_special_tokens": False}, "add_special_tokens=False"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": "a", "instruction": "Find this"}, "instruction"),
        ({"input": "a", "input_type": "clustering"}, "input_type='clustering'"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens=257"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens=2"),
        ({"input": "a", "truncate": False, "truncate_prompt_tokens": -1}, "disagrees with truncate"),
    ],
)
def test_a_bad_request_is_a_400(url, body, cause):
    reply = post(url, "/v1/embeddings", **body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_an_unknown_field_is_named(direct_url):
    assert "'colour'" in post(direct_url, "/v1/embeddings", input="a", colour="red").json()["warnings"][0]


def test_each_kind_of_model_refuses_the_others_work(direct_url, smol_url):
    for url, path, body in ((direct_url, "/v1/completions", {"prompt": "a"}), (smol_url, "/api/embed", {"input": "a"})):
        reply = post(url, path, **body)
        assert (reply.status_code, "embedding model" in reply.text) == (400, True)


@pytest.mark.peers
@pytest.mark.parametrize("dialect", ["llamacpp", "ollama"])
def test_a_gateway_embeds_with_a_real_upstream(minilm, dialect, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    arguments = minilm.engine.info.files[0], tmp_path
    upstream = peers.ollama(*arguments) if dialect == "ollama" else peers.llama_server(*arguments, "--embeddings")
    with upstream as peer, serve(Gateway(peer.url, dialect)) as url:
        vectors = [entry["embedding"] for entry in post(url, "/v1/embeddings", input=SHORT).json()["data"]]
        np.testing.assert_allclose(vectors, np.load(VECTORS)[:3], atol=1e-3)
        refused = post(url, "/v1/embeddings", input=LONG * 2)
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded"), refused.text
        assert post(url, "/api/embed", input=LONG * 2).status_code == 400
        assert post(url, "/api/embed", input=LONG * 2, truncate=True).status_code == (
            200 if dialect == "ollama" else 400
        )
