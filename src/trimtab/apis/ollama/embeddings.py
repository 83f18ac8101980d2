"""Ollama's embeddings: /api/embed, and the older /api/embeddings."""

from __future__ import annotations

import time
from typing import Any

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, ModelBody
from trimtab.apis.ollama.replies import error_shape
from trimtab.apis.openai.embeddings import texts_in
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings

EMBED_PATH = "/api/embed"


class _EmbeddingBody(ModelBody, total=False):
    keep_alive: Any
    options: dict[str, Any]  # Clients send their knobs here too, and none of those can matter.


class EmbedBody(_EmbeddingBody, total=False):
    input: str | list[Any]
    truncate: bool
    dimensions: int


class OlderEmbedBody(_EmbeddingBody, total=False):
    prompt: str


class Embedded(TypedDict, total=False):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int  # Nanoseconds.


def _embed(body: Body, served: ServedModel) -> EmbeddingCall | Json:
    """A request without input only asks for the model to be loaded."""
    began = time.monotonic_ns()
    fields = body.read(EmbedBody)
    if not fields.get("input"):
        return {"model": served.name, "embeddings": []}

    def reply(embeddings: Embeddings) -> Json:
        return {
            "model": served.name,
            "embeddings": [vector.tolist() for vector in embeddings.vectors],
            "prompt_eval_count": embeddings.prompt_tokens,
            "total_duration": time.monotonic_ns() - began,
        }

    texts = texts_in(fields["input"], served)
    dimensions = fields.get("dimensions") or None  # 0 is its off value.
    return EmbeddingCall(EmbeddingRequest(texts, "input", fields.get("truncate", True), dimensions), reply)


def _embed_one(body: Body, served: ServedModel) -> EmbeddingCall | Json:
    prompt = body.read(OlderEmbedBody).get("prompt")
    if not prompt:
        return {"embedding": []}
    request = EmbeddingRequest([prompt], "prompt", truncate=True)
    return EmbeddingCall(request, lambda embeddings: {"embedding": embeddings.vectors[0].tolist()})


ROUTES = (
    Route("POST", EMBED_PATH, _embed, error_shape, "Embed texts, as Ollama does", body=EmbedBody, reply=Embedded),
    Route("POST", "/api/embeddings", _embed_one, error_shape, "Embed one text, as Ollama did", body=OlderEmbedBody),
)
