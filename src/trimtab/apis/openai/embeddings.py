"""OpenAI's embeddings: the route, and its reply as an upstream's."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any, Literal, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json
from trimtab.apis.embedding_options import EmbeddingOptions, read_request, texts_in
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import Embeddings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EMBEDDINGS_PATH = "/v1/embeddings"


class EmbeddingsBody(EmbeddingOptions, total=False):
    input: Required[str | list[Any]]
    encoding_format: Literal["float", "base64"]


class _Embedding(TypedDict, total=False):
    object: str
    index: Required[int]
    embedding: Required[list[float] | str]


class PromptUsage(TypedDict, total=False):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict, total=False):
    object: str
    model: str
    data: list[_Embedding]
    usage: PromptUsage | None


def usage_of(embeddings: Embeddings) -> Json:
    tokens = embeddings.prompt_tokens
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}} if tokens else {}


def _embed(body: Body, served: ServedModel) -> EmbeddingCall:
    fields = body.read(EmbeddingsBody)
    request = read_request(body, fields, texts_in(fields["input"], served), "input")

    def written(vector: NDArray[np.float32]) -> Any:
        if fields.get("encoding_format") == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    def reply(embeddings: Embeddings) -> Json:
        return {
            "object": "list",
            "model": served.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": written(vector)}
                for index, vector in enumerate(embeddings.vectors)
            ],
            **usage_of(embeddings),
        }

    return EmbeddingCall(request, reply)


_ROUTE = Route(
    "POST",
    EMBEDDINGS_PATH,
    _embed,
    error_shape,
    "Embed texts",
    body=EmbeddingsBody,
    reply=EmbeddingList,
    kind="embedding",
)
ROUTES = (_ROUTE,)
