"""A reranking from an upstream that has /v1/rerank."""

from __future__ import annotations

import numpy as np

from trimtab.apis.body import Json
from trimtab.apis.rerank import RERANK_PATH, Ranking
from trimtab.apis.upstream import broken, parse
from trimtab.core.embeddings import Embeddings
from trimtab.core.reranking import RerankRequest, sigmoid
from trimtab.errors import RequestError
from trimtab.server.gateway.texts import post_texts
from trimtab.server.gateway.transport import Transport

_GIVE_LOGITS = ("llamacpp", "vllm")  # The first always, and the second if it is asked to.
_RERANK = ("openai", *_GIVE_LOGITS)


async def rerank(transport: Transport, dialect: str, model: str | None, request: RerankRequest) -> Embeddings:
    """All the scores are asked for, since `top_n` is applied here."""
    if dialect not in _RERANK:
        raise RequestError(f"a gateway reranks only before {', '.join(_RERANK)}, and not {dialect}", param="model")
    if not request.texts:
        return Embeddings(np.empty((0, 1), np.float32), 0)
    payload = await post_texts(transport, RERANK_PATH, _body(request, dialect), model, request)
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


def _body(request: RerankRequest, dialect: str) -> Json:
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
