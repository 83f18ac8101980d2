"""llama.cpp's own route for embeddings."""

from __future__ import annotations

from typing import Any

from trimtab.apis.body import Body, Json
from trimtab.apis.embedding_options import EmbeddingOptions, read_request, texts_in
from trimtab.apis.llamacpp.replies import error_shape
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import Embeddings


class ContentBody(EmbeddingOptions, total=False):
    content: str | list[Any]
    input: str | list[Any]


def _embed(body: Body, served: ServedModel) -> EmbeddingCall:
    fields: Json = {**body.read(ContentBody)}
    field = "input" if "input" in fields else "content"
    if field == "input" and "content" in fields:
        body.unread["content"] = fields["content"]  # It is refused, as any second text is.
    return EmbeddingCall(read_request(body, fields, texts_in(fields.get(field, []), served, field), field), _reply)


def _reply(embeddings: Embeddings) -> list[Json]:
    """Each text has a list of vectors, since llama-server can give one for each token."""
    return [{"index": index, "embedding": [vector.tolist()]} for index, vector in enumerate(embeddings.vectors)]


_ROUTE = Route(
    "POST", "/embedding", _embed, error_shape, "Embed texts, as llama.cpp does", body=ContentBody, kind="embedding"
)
ROUTES = (_ROUTE,)
