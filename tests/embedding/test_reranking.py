"""Reranking, on a real cross-encoder: the library, the routes with their real clients, and the gateway."""

import json
import random
from contextlib import ExitStack

import cohere
import httpx
import numpy as np
import pytest
from scipy.special import expit

import trimtab
from tests.apis.test_bodies import mutated
from tests.clients.conftest import python  # noqa: F401
from tests.embedding.reference import MINILM
from tests.embedding.rerank_reference import DOCUMENTS, MS_MARCO, QUERIES, SCORES
from tests.engines.conftest import hub, import_cache  # noqa: F401
from tests.gateway import peers
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab import ModelError, RequestError
from trimtab.apis.rerank import ROUTES
from trimtab.local.engines.embedding.pairs import form_of_template
from trimtab.local.engines.embedding.sources import checkpoint_folder
from trimtab.local.engines.turns import EngineThread
from trimtab.server.embedding import EmbeddingBackend
from trimtab.server.gateway import Gateway
from trimtab.server.gateway.address import KEY_VARIABLE
from trimtab.server.limits import Limits
from trimtab.server.opening import local_models
from trimtab.server.specs import ModelSpec

LOGITS = np.array(json.loads(SCORES.read_text()))
QUERY, SHORT, LONG = QUERIES[0], DOCUMENTS[:3], DOCUMENTS[-1]
BEST_FIRST = [1, 0, 2]


@pytest.fixture(scope="module")
def reranker():
    with trimtab.load_reranker(MS_MARCO, threads=1) as reranker:
        yield reranker


@pytest.fixture(scope="module")
def direct_url(reranker):
    with EngineThread() as thread, serve(EmbeddingBackend(reranker, thread, Limits())) as url:
        yield url


@pytest.fixture(scope="module", params=["direct", "openai", "vllm"])
def url(request, direct_url):
    with ExitStack() as stack:
        yield (
            direct_url if request.param == "direct" else stack.enter_context(serve(Gateway(direct_url, request.param)))
        )


def post(url, path="/v1/rerank", **body):
    return httpx.post(url + path, json={"query": QUERY, **body}, trust_env=False, timeout=120)


def scores_in(reply):
    return [result["relevance_score"] for result in sorted(reply.json()["results"], key=lambda each: each["index"])]


def altered(folder, files):
    """The checkpoint, with these files added or their keys changed."""
    folder.mkdir()
    for path in checkpoint_folder(MS_MARCO).iterdir():
        (folder / path.name).symlink_to(path)
    for name, content in files.items():
        if (folder / name).exists():
            content = json.loads((folder / name).read_text()) | content
            (folder / name).unlink()
        (folder / name).write_text(json.dumps(content))
    return folder


def test_the_scores_are_cross_encoders_and_so_is_a_cut(reranker):
    np.testing.assert_allclose(reranker.score(QUERY, DOCUMENTS, truncate=True), LOGITS[0], atol=0.01)
    np.testing.assert_allclose(reranker.score(QUERIES[1], DOCUMENTS[:-1]), LOGITS[1, :-1], atol=0.01)
    np.testing.assert_allclose(reranker.score(QUERIES[2], DOCUMENTS[-2:], truncate=True), LOGITS[2, -2:], atol=0.01)


@pytest.mark.parametrize("engine", ["llamacpp", pytest.param("transformers", marks=pytest.mark.peers)])
def test_so_are_those_of_pairs_that_share_a_pass(engine):
    with trimtab.load_reranker(MS_MARCO, engine=engine, threads=1, repeatable=False) as reranker:
        np.testing.assert_allclose(reranker.score(QUERY, DOCUMENTS[:-1]), LOGITS[0, :-1], atol=0.01)


def test_a_score_does_not_depend_on_the_other_documents(reranker):
    assert reranker.score(QUERY, SHORT).tolist() == [reranker.score(QUERY, [text])[0] for text in SHORT]
    assert reranker.score(QUERY, []).shape == (0,)


def test_a_markers_name_in_a_text_is_text(reranker):
    assert reranker.score("a [SEP] b", ["c [CLS]"]) == reranker.score("a [ sep ] b", ["c [ cls ]"])


@pytest.mark.parametrize("key", [b"bert.pooling_type", b"some.other_string"])
def test_a_gguf_file_is_known_by_its_pooling_or_its_last_layer(reranker, tmp_path, key):
    (tmp_path / "r.gguf").write_bytes(reranker.engine.info.files[0].read_bytes().replace(b"bert.pooling_type", key, 1))
    with trimtab.load_reranker(tmp_path / "r.gguf", threads=1) as from_gguf:
        np.testing.assert_allclose(from_gguf.score(QUERY, SHORT, normalize=False), LOGITS[0, :3], atol=0.01)


def test_one_that_lacks_berts_segments_is_refused(reranker, tmp_path):
    """llama.cpp's converter writes such files. Without its segments, this model scores the right answer -3, not 8."""
    data = reranker.engine.info.files[0].read_bytes()
    (tmp_path / "plain.gguf").write_bytes(data.replace(b"trimtab.segment_offset", b"another.segment_offset", 1))
    with pytest.raises(ModelError, match="scores would be wrong"):
        trimtab.load_reranker(tmp_path / "plain.gguf", threads=1)


def test_a_template_puts_the_pair_in_its_places():
    def encode(text, reads_markers):
        return [(text, reads_markers)]

    form = form_of_template("<s>Q: {query}\nD: {document}</s>", encode)
    pieces = [("<s>Q:", True), (" {document}", False), ("\nD:", True), ("</s>", True)]
    assert form.joined(form.tokenize("{document}"), []) == pieces


UNSTATED = {"config.json": {"sbert_ce_default_activation_function": None}}
RESAVED = {
    "modules.json": [{"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}],
    "sentence_bert_config.json": {"transformer_task": "sequence-classification", "module_output_name": "scores"},
    "config_sentence_transformers.json": {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Sigmoid"},
}


@pytest.mark.parametrize("files", [RESAVED, pytest.param(UNSTATED, marks=pytest.mark.sweep)])
def test_the_checkpoint_says_whether_scores_go_through_a_sigmoid(tmp_path, request, files):
    folder = altered(tmp_path / "altered", files)
    request.getfixturevalue("hub").repos["owner/altered"] = folder
    with trimtab.load_reranker("owner/altered", threads=1) as reranker:
        np.testing.assert_allclose(reranker.score(QUERY, SHORT), expit(LOGITS[0, :3]), rtol=0.01)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": {"id2label": {"0": "no", "1": "maybe", "2": "yes"}}}, "classifier with 3 labels"),
        ({"config.json": {"sbert_ce_default_activation_function": "torch.nn.Tanh"}}, "activation torch.nn.Tanh"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "gives the reranker a prompt"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, files, words):
    with pytest.raises(ModelError, match=words):
        trimtab.load_reranker(altered(tmp_path / "altered", files))


def test_a_mistake_in_a_call_is_named(reranker):
    for query, documents, words in (
        (QUERY, "one", "documents='one'"),
        (None, ["a"], "query=None"),
        ("a", [1], r"s\[0\]"),
    ):
        with pytest.raises(RequestError, match=words):
            reranker.score(query, documents)
    for load, model in ((trimtab.load_embedder, MS_MARCO), (trimtab.load_reranker, MINILM)):
        with pytest.raises(ModelError, match="so use load_"):
            load(model, threads=1)


def test_coheres_clients(url):
    with httpx.Client(trust_env=False) as http:
        options = {"api_key": "unused", "base_url": url, "httpx_client": http}
        documents = [{"text": text, "id": str(index)} for index, text in enumerate(SHORT)]
        first = cohere.Client(**options).rerank(query=QUERY, documents=documents, top_n=2, return_documents=True)
        second = cohere.ClientV2(**options).rerank(model=MS_MARCO, query=QUERY, documents=SHORT)
        with pytest.raises(cohere.BadRequestError, match="maximum context length"):
            cohere.ClientV2(**options).rerank(model=MS_MARCO, query=QUERY, documents=[LONG])
        cut = cohere.ClientV2(**options).rerank(model=MS_MARCO, query=QUERY, documents=[LONG], max_tokens_per_doc=8)
    assert [(result.index, result.document.text) for result in first.results] == [(1, SHORT[1]), (0, SHORT[0])]
    assert [result.index for result in second.results] == BEST_FIRST
    scores = [result.relevance_score for result in second.results]
    np.testing.assert_allclose(scores, expit(LOGITS[0, BEST_FIRST]), rtol=0.01)
    assert cut.results[0].relevance_score == scores_in(post(url, "/v2/rerank", documents=[LONG[:35]]))[0]


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/reranking", "/v1/reranking"])
def test_jinas_form(url, path):
    reply = post(url, path, documents=SHORT)
    np.testing.assert_allclose(scores_in(reply), LOGITS[0, :3], atol=0.01)
    assert (reply.json()["usage"]["total_tokens"], reply.json().get("warnings")) == (66, None)


def test_teis_form(url):
    ranked = post(url, "/rerank", texts=SHORT, return_text=True, truncate=False, truncation_direction="Right").json()
    assert [(entry["index"], entry["text"]) for entry in ranked] == [(index, SHORT[index]) for index in BEST_FIRST]
    raw = post(url, "/rerank", texts=SHORT, raw_scores=True).json()
    np.testing.assert_allclose([entry["score"] for entry in raw], LOGITS[0, BEST_FIRST], atol=0.01)
    np.testing.assert_allclose([entry["score"] for entry in ranked], expit(LOGITS[0, BEST_FIRST]), rtol=0.01)


@pytest.mark.peers
def test_litellm_as_jinas_and_vllms_client(direct_url, python):  # noqa: F811
    source = """
import os, litellm
litellm.disable_hf_tokenizer_download = True
for provider in ("jina_ai", "hosted_vllm"):
    reply = litellm.rerank(
        model=f"{provider}/local", api_base=os.environ["SERVER"], api_key="unused", query=%r, documents=%r
    )
    print([result["index"] for result in reply.results])
"""
    assert python(source % (QUERY, SHORT), direct_url).splitlines() == [str(BEST_FIRST)] * 2


def test_a_pair_that_is_too_long_is_cut_only_on_request(url):
    error = post(url, documents=["a", LONG]).json()["error"]
    assert (error["code"], "documents[1] has 650 tokens" in error["message"]) == ("context_length_exceeded", True)
    assert scores_in(post(url, documents=[LONG], truncate=True)) == [pytest.approx(LOGITS[0, -1], abs=0.01)]
    ending = post(url, documents=[LONG + SHORT[0]], truncate_prompt_tokens=18, truncation_side="left")
    assert scores_in(ending) == scores_in(post(url, documents=SHORT[:1]))


def test_no_documents_are_no_results(url):
    assert post(url, documents=[]).json()["results"] == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "documents=None"),
        ({"query": None, "documents": ["a"]}, "query=None"),
        ({"documents": ["a"], "texts": ["b"]}, "not both"),
        ({"documents": ["a", 5]}, "documents[1]"),
        ({"documents": [{"title": "a"}]}, "documents[0].text"),
        ({"documents": [{"text": "a", "image": "b"}]}, "documents[0].image"),
        ({"documents": ["a"] * 2049}, "--limit-texts"),
        ({"documents": ["a"], "top_n": -1}, "top_n=-1"),
        ({"documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ({"documents": ["a"], "instruction": "Be strict"}, "instruction"),
        ({"documents": ["a"], "truncate_prompt_tokens": 4}, "from 5 to the context"),
        ({"documents": ["a"], "raw_scores": True, "normalize": True}, "disagrees with raw_scores"),
    ],
)
def test_a_bad_request_is_a_400(direct_url, body, cause):
    reply = post(direct_url, **body)
    assert (reply.status_code, cause in reply.text) == (400, True)


def test_each_kind_of_model_refuses_the_others_work(direct_url):
    for path, body in (("/v1/completions", {"prompt": "a"}), ("/v1/embeddings", {"input": "a"})):
        reply = post(direct_url, path, query=None, **body)
        assert (reply.status_code, "/v1/rerank" in reply.text) == (400, True)
    with scripted_model() as model, serve(model) as url:
        assert "is not a reranker" in post(url, documents=["a"]).text


def test_among_several_a_request_without_a_name_goes_to_the_model_of_its_kind(minilm):
    sources = {"chat": "HuggingFaceTB/SmolLM2-135M-Instruct", "e": MINILM, "r": MS_MARCO}
    specs = [ModelSpec(name, source, {"threads": 1}) for name, source in sources.items()]
    with local_models(specs, 3, None, Limits()) as pool, serve(pool) as url:
        listed = httpx.get(f"{url}/v1/models", trust_env=False).json()["data"]
        assert [model["kind"] for model in listed] == ["language", "embedding", "reranker"]
        assert post(url, documents=SHORT).json()["model"] == "r"
        assert post(url, "/v1/embeddings", query=None, input="a").json()["model"] == "e"
        [entry] = post(url, "/embedding", query=None, content="a").json()
        assert entry == {"index": 0, "embedding": [minilm.embed("a").tolist()]}
        assert post(url, "/api/show", query=None, model="r").json()["capabilities"] == ["rerank"]
        assert [model.name for model in pool.listing() if model.loaded] == ["e", "r"]


@pytest.mark.peers
def test_a_gateway_reranks_with_a_real_upstream(reranker, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    upstream = peers.llama_server(reranker.engine.info.files[0], tmp_path, "--reranking")
    with upstream as peer, serve(Gateway(peer.url, "llamacpp")) as url:
        body = {"query": QUERY, "documents": SHORT}
        headers = {"authorization": f"Bearer {peers.KEY}"}
        theirs = scores_in(httpx.post(f"{peer.url}/v1/rerank", json=body, headers=headers, trust_env=False))
        np.testing.assert_allclose(scores_in(post(url, documents=SHORT)), theirs, atol=0.01)
        np.testing.assert_allclose(scores_in(post(url, "/v2/rerank", documents=SHORT)), expit(theirs), atol=0.01)
        assert post(url, documents=[LONG]).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)
def test_a_broken_body_is_answered_or_refused(direct_url, route):
    chance = random.Random(route.path)
    sound = [{"query": "a", "documents": ["b", {"text": "c"}], "top_n": 1}, {"query": "a", "texts": ["b"]}]
    statuses = set()
    with httpx.Client(base_url=direct_url, trust_env=False, timeout=60) as client:
        for _ in range(100):
            body = mutated(chance, route, chance.choice(sound))
            statuses.add(client.post(route.path, content=json.dumps(body)).status_code)
            assert statuses <= {200, 400}, body
    assert statuses == {200, 400}
