"""OpenAI's embeddings: the route, and its reply as an upstream's."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Any, Literal, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, ModelBody
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.errors import bad_field

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

EMBEDDINGS_PATH = "/v1/embeddings"
_NO_IDS = (
    "must be text, since token ids are likely those of OpenAI's vocabulary and not this model's; "
    "in LangChain, set check_embedding_ctx_length=False"
)


class EmbeddingsBody(ModelBody, total=False):
    input: Required[str | list[Any]]
    encoding_format: Literal["float", "base64"]
    dimensions: int
    truncate: bool  # Trimtab's own.
    user: str


class _Embedding(TypedDict, total=False):
    object: str
    index: Required[int]
    embedding: Required[list[float] | str]


class _EmbeddingUsage(TypedDict, total=False):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict, total=False):
    object: str
    model: str
    data: list[_Embedding]
    usage: _EmbeddingUsage | None


def texts_in(given: str | list[Any], served: ServedModel) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not texts:
        raise bad_field("input", given, "must hold one or more texts")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise bad_field(f"input[{index}]", text, _NO_IDS if isinstance(text, int | list) else "must be a string")
    served.host.check_limit("texts", len(texts), "input has {} texts", param="input")
    return texts


def _embed(body: Body, served: ServedModel) -> EmbeddingCall:
    fields = body.read(EmbeddingsBody)
    texts = texts_in(fields["input"], served)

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
            "usage": {"prompt_tokens": embeddings.prompt_tokens, "total_tokens": embeddings.prompt_tokens},
        }

    return EmbeddingCall(
        EmbeddingRequest(texts, "input", fields.get("truncate", False), fields.get("dimensions")), reply
    )


ROUTES = (Route("POST", EMBEDDINGS_PATH, _embed, error_shape, "Embed texts", body=EmbeddingsBody, reply=EmbeddingList),)
