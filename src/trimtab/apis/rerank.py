"""Reranking, in the form that Cohere, Jina, vLLM and llama.cpp share, and in TEI's."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, ModelBody, at_least
from trimtab.apis.embedding_options import CutOptions, options_in, refuse_unsupported
from trimtab.apis.openai.embeddings import PromptUsage, usage_of
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import Embeddings
from trimtab.core.reranking import RerankRequest
from trimtab.errors import RequestError, bad_field

RERANK_PATH = "/v1/rerank"
# Fields that would change the scores and are not honoured, each with the values at which it changes nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "rank_fields": (["text"], []),
    **dict.fromkeys(("instruction", "instruct", "chat_template", "lora", "lora_path"), ("", [])),
}
_NOT_TEXT = ("image", "image_url", "video", "content")


class RerankBody(ModelBody, CutOptions, total=False):
    query: Required[str]
    documents: list[str | dict[str, Any]]
    texts: list[str]  # TEI.
    top_n: Annotated[int, at_least(0)]
    return_documents: bool
    return_text: bool  # TEI.
    max_tokens_per_doc: Annotated[int, at_least(0)]  # Cohere.
    normalize: bool
    use_activation: bool  # vLLM.
    raw_scores: bool  # TEI.
    user: str


class _RankedDocument(TypedDict, total=False):
    index: Required[int]
    relevance_score: Required[float]
    document: Any


class Ranking(TypedDict, total=False):
    id: str
    model: str
    results: Required[list[_RankedDocument]]
    usage: PromptUsage | None


def _rerank(body: Body, served: ServedModel, *, is_cohere_v2: bool = False) -> EmbeddingCall:
    if served.kind != "reranker" and (served.tokenizer or served.dimensions):  # A gateway leaves it to its upstream.
        raise RequestError(f"{served.name} is not a reranker; serve one beside it", param="model")
    fields = body.read(RerankBody)
    refuse_unsupported(body, _UNSUPPORTED, "the scores")
    field: Literal["texts", "documents"] = "texts" if "texts" in fields else "documents"
    if field == "texts" and "documents" in fields:
        raise RequestError("give documents or texts, and not both", param="texts")
    if field not in fields:
        raise bad_field(field, None, "must be a list")
    documents: Sequence[Any] = fields[field]
    served.host.check_limit("texts", len(documents), f"{field} has {{}} texts", param=field)
    texts = [_text_of(document, f"{field}[{index}]") for index, document in enumerate(documents)]
    options = options_in(fields)
    if field == "texts" or is_cohere_v2:  # These APIs promise scores from 0 to 1.
        options.setdefault("normalize", True)
    if most := fields.get("max_tokens_per_doc"):
        options = {"truncate": True, **options, "max_document_tokens": most}
        options["spellings"]["max_document_tokens"] = "max_tokens_per_doc"
    request = RerankRequest(texts, field, query=fields["query"], **options)
    if field == "texts":
        return EmbeddingCall(request, partial(_tei_reply, fields, texts))
    return EmbeddingCall(request, partial(_reply, fields, documents, served.name))


def _text_of(document: str | Json, where: str) -> str:
    """An object's other fields are the caller's own, and come back with it."""
    if isinstance(document, str):
        return document
    for name in _NOT_TEXT:
        if document.get(name):
            raise bad_field(f"{where}.{name}", document[name], "cannot be ranked; only text can")
    text = document.get("text")
    if not isinstance(text, str):
        raise bad_field(f"{where}.text", text, "must be a string")
    return text


def _best_first(scored: Embeddings, fields: Mapping[str, Any]) -> list[tuple[int, float]]:
    """Equal scores keep their order. A `top_n` of 0 is for all, as in vLLM."""
    ranked = sorted(enumerate(scored.vectors[:, 0].tolist()), key=lambda entry: -entry[1])
    return ranked[: fields.get("top_n") or None]


def _reply(fields: Mapping[str, Any], documents: Sequence[str | Json], model: str, scored: Embeddings) -> Json:
    results = []
    for index, score in _best_first(scored, fields):
        result: Json = {"index": index, "relevance_score": score}
        if fields.get("return_documents") or fields.get("return_text"):
            document = documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result)
    return {"id": str(uuid.uuid4()), "object": "list", "model": model, "results": results, **usage_of(scored)}


def _tei_reply(fields: Mapping[str, Any], texts: Sequence[str], scored: Embeddings) -> list[Json]:
    with_text = fields.get("return_text") or fields.get("return_documents")
    return [
        {"index": index, "score": score, **({"text": texts[index]} if with_text else {})}
        for index, score in _best_first(scored, fields)
    ]


_ROUTE = Route(
    "POST",
    RERANK_PATH,
    _rerank,
    error_shape,
    "Rank documents for a query",
    body=RerankBody,
    reply=Ranking,
    kind="reranker",
)
ROUTES = (
    _ROUTE,
    replace(_ROUTE, path="/v1/reranking", summary=""),
    replace(_ROUTE, path="/v2/rerank", handle=partial(_rerank, is_cohere_v2=True), summary="Rank, as Cohere does"),
)
