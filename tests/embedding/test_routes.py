import httpx
import numpy as np
import ollama
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.embedding.reference import MINILM, TEXTS, VECTORS
from tests.gateway import peers
from tests.serving import serve
from trimtab.backends.gateway import Gateway
from trimtab.backends.gateway.address import KEY_VARIABLE
from trimtab.server.embedding import EmbeddingBackend
from trimtab.server.limits import Limits
from trimtab.server.opening import new_engine_thread

SHORT, LONG = TEXTS[:3], TEXTS[-1]


@pytest.fixture(scope="module")
def direct_url(minilm):
    with new_engine_thread() as thread, serve(EmbeddingBackend(minilm, thread, Limits())) as url:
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


def test_a_text_past_the_context_is_refused_unless_it_may_be_cut(url):
    refused = post(url, "/v1/embeddings", input=LONG)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert post(url, "/api/embed", input=LONG, truncate=False).status_code == 400


def test_ollamas_route_cuts_by_default_and_shows_what_the_model_does(direct_url):
    assert post(direct_url, "/api/embed", input=LONG).json()["prompt_eval_count"] == 256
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
    ],
)
def test_a_bad_request_is_a_400(url, body, cause):
    reply = post(url, "/v1/embeddings", **body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_an_unknown_field_is_named(direct_url):
    assert "'input_type'" in post(direct_url, "/v1/embeddings", input="a", input_type="query").json()["warnings"][0]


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
        assert post(url, "/api/embed", input=LONG * 2).status_code == (200 if dialect == "ollama" else 400)
