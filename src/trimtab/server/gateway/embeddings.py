"""Having an upstream embed texts, or rank them."""

from __future__ import annotations

import base64
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trimtab.apis.body import Json
from trimtab.apis.rerank import RERANK_PATH, Ranking
from trimtab.apis.upstream import Upstream, broken, is_error, parse
from trimtab.core.embeddings import EmbeddingRequest, Embeddings, shortened_to
from trimtab.core.reranking import RerankRequest, sigmoid
from trimtab.errors import RequestError, UpstreamError
from trimtab.server.gateway.failures import TOO_LONG, refusal
from trimtab.server.gateway.transport import Transport

_TEXTS_AT_ONCE = 128  # So that a reply stays well within the largest that is read.
_PAST_BATCH = "is too large to process"  # llama-server says so with a 500.
_GIVE_LOGITS = ("llamacpp", "vllm")  # The first always, and the second if it is asked to.
_RERANK = ("openai", *_GIVE_LOGITS)


async def embed(transport: Transport, upstream: Upstream, model: str | None, request: EmbeddingRequest) -> Embeddings:
    """`dimensions` is applied here, since some upstreams ignore it."""
    _check_options(upstream, request)
    rows = []
    counts = []
    for start in range(0, len(request.texts), _TEXTS_AT_ONCE):
        part = replace(request, texts=request.texts[start : start + _TEXTS_AT_ONCE])
        vectors, count = await _embed_part(transport, upstream, model, part)
        if len(vectors) != len(part.texts):
            raise broken(f"has {len(vectors)} vectors for {len(part.texts)} texts")
        rows += vectors
        counts.append(count)
    if len(set(map(len, rows))) > 1 or not all(len(row) and np.isfinite(row).all() for row in rows):
        raise broken("has vectors of different lengths, or with values that are not numbers")
    matrix = np.array(rows)
    are_unit = np.allclose(np.linalg.norm(matrix, axis=1), 1, atol=1e-2)  # Some models do not scale theirs.
    shortened = shortened_to(matrix, request.dimensions, normalize=bool(request.normalize or are_unit))
    return Embeddings(shortened, sum(counts) if all(counts) else 0)


def _check_options(upstream: Upstream, request: EmbeddingRequest) -> None:
    asked = {
        "max_tokens": request.max_tokens is not None,
        "cut_side": request.truncate and request.cut_side == "left",
        "prompt_name": request.prompt_name is not None,
        "normalize": request.normalize is False,
    }
    for option, is_asked in asked.items():
        if is_asked and option not in upstream.embedding_options:
            raise request.bad_option(option, "cannot be passed to this upstream")


async def _embed_part(
    transport: Transport, upstream: Upstream, model: str | None, request: EmbeddingRequest
) -> tuple[list[NDArray[np.float32]], int]:
    path, body = upstream.write_embedding(request)
    payload = await _post_texts(transport, path, body, model, request)
    vectors, tokens = upstream.read_embedding(payload)
    return list(map(_vector, vectors)), tokens


def _vector(written: list[float] | str) -> NDArray[np.float32]:
    if isinstance(written, list):
        with np.errstate(over="ignore"):
            return np.array(written, np.float32)
    try:
        return np.frombuffer(base64.b64decode(written, validate=True), "<f4")
    except ValueError:
        raise broken("has a vector that is not float32 in base64") from None


async def rerank(transport: Transport, dialect: str, model: str | None, request: RerankRequest) -> Embeddings:
    """All the scores are asked for, since `top_n` is applied here."""
    if dialect not in _RERANK:
        raise RequestError(f"a gateway reranks only before {', '.join(_RERANK)}, and not {dialect}", param="model")
    if not request.texts:
        return Embeddings(np.empty((0, 1), np.float32), 0)
    payload = await _post_texts(transport, RERANK_PATH, _rerank_body(request, dialect), model, request)
    reply = parse(Ranking, payload)
    results = sorted(reply["results"], key=lambda result: result["index"])
    if [result["index"] for result in results] != list(range(len(request.texts))):
        raise broken(f"does not score each of {len(request.texts)} documents once")
    with np.errstate(over="ignore"):
        scores = np.array([[result["relevance_score"]] for result in results], np.float32)
    if not np.isfinite(scores).all():
        raise broken("has scores that are not numbers")
    if request.normalize and dialect in _GIVE_LOGITS:
        scores = sigmoid(scores)
    return Embeddings(scores, (reply.get("usage") or {}).get("total_tokens", 0))


def _rerank_body(request: RerankRequest, dialect: str) -> Json:
    """The options are under vLLM's names. llama-server would pass over them, and refuses a pair that is too long."""
    for option in ("max_tokens", "max_document_tokens"):
        if dialect == "llamacpp" and getattr(request, option):
            raise request.bad_option(option, "cannot be passed to this upstream")
    activation = request.normalize
    if activation and dialect in _GIVE_LOGITS:
        activation = False
    options = {
        "use_activation": activation,
        "truncate_prompt_tokens": request.max_tokens or -1 if request.truncate else None,
        "truncation_side": request.cut_side,
        "max_tokens_per_doc": request.max_document_tokens,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return {"query": request.query, "documents": list(request.texts), **given}


async def _post_texts(
    transport: Transport, path: str, body: Json, model: str | None, request: EmbeddingRequest
) -> bytes:
    try:
        payload = await transport.post(path, {**body, "model": model} if model else body)
    except UpstreamError as error:
        if error.code != TOO_LONG and _PAST_BATCH not in str(error):
            raise
        advice = " (this upstream cannot be asked to truncate)" if request.truncate else ""
        raise UpstreamError(f"{error}{advice}", TOO_LONG, 400) from None
    if is_error(payload):
        raise refusal(None, payload, transport.address.redacted)
    return payload
