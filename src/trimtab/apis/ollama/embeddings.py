"""Ollama's embeddings: /api/embed, and the older /api/embeddings."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json
from trimtab.apis.embedding_options import OPTION_NAMES, EmbeddingOptions, read_request, refuse_other_texts, texts_in
from trimtab.apis.ollama.replies import error_shape
from trimtab.apis.route import EmbeddingCall, Route, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.errors import bad_field

EMBED_PATH = "/api/embed"


class _EmbeddingBody(EmbeddingOptions, total=False):
    keep_alive: Any
    options: dict[str, Any]  # Clients send their knobs here too, and of those only num_ctx can matter.


class EmbedBody(_EmbeddingBody, total=False):
    input: str | list[Any]


class OlderEmbedBody(_EmbeddingBody, total=False):
    prompt: str


class Embedded(TypedDict, total=False):
    model: str
    embeddings: list[list[float]]
    prompt_eval_count: int
    total_duration: int  # Nanoseconds.


def _embed(body: Body, served: ServedModel) -> EmbeddingCall | Json:
    began = time.monotonic_ns()
    request = _read(body, body.read(EmbedBody), "input", served)
    if request is None:
        return {"model": served.name, "embeddings": []}

    def reply(embeddings: Embeddings) -> Json:
        return {
            "model": served.name,
            "embeddings": [vector.tolist() for vector in embeddings.vectors],
            **({"prompt_eval_count": embeddings.prompt_tokens} if embeddings.prompt_tokens else {}),
            "total_duration": time.monotonic_ns() - began,
        }

    return EmbeddingCall(request, reply)


def _embed_one(body: Body, served: ServedModel) -> EmbeddingCall | Json:
    request = _read(body, body.read(OlderEmbedBody), "prompt", served)
    if request is None:
        return {"embedding": []}
    return EmbeddingCall(request, lambda embeddings: {"embedding": embeddings.vectors[0].tolist()})


def _read(body: Body, fields: Mapping[str, Any], field: str, served: ServedModel) -> EmbeddingRequest | None:
    """None for a request without text, which only asks for the model to be loaded."""
    if not fields.get(field):
        refuse_other_texts(body, field)
        for name, value in body.unread.items():
            if value and isinstance(value, str | list):  # Most likely the text, under a misspelt name.
                raise bad_field(name, value, f"is not a field here, and there is no text in {field}")
        return None
    options = fields.get("options", {})
    for name in OPTION_NAMES & options.keys():
        raise bad_field(f"options.{name}", options[name], "belongs beside options, and not inside them")
    given = {name: value for name, value in fields.items() if (name, value) != ("dimensions", 0)}  # Its off value.
    request = read_request(body, given, texts_in(fields[field], served), field)
    context = options.get("num_ctx")
    if request.truncate and not request.max_tokens and type(context) is int and 0 < context < (served.context or 0):
        return replace(request, max_tokens=context, spellings={**request.spellings, "max_tokens": "options.num_ctx"})
    return request


_ROUTE = partial(Route, "POST", error=error_shape, kind="embedding")
ROUTES = (
    _ROUTE(EMBED_PATH, _embed, summary="Embed texts, as Ollama does", body=EmbedBody, reply=Embedded),
    _ROUTE("/api/embeddings", _embed_one, summary="Embed one text, as Ollama did", body=OlderEmbedBody),
)
