"""Embeddings from an upstream."""

from __future__ import annotations

import base64
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trimtab.apis.upstream import Upstream, broken
from trimtab.core.embeddings import EmbeddingRequest, Embeddings, shortened_to
from trimtab.server.gateway.texts import post_texts
from trimtab.server.gateway.transport import Transport

_TEXTS_AT_ONCE = 128  # So that a reply stays well within the largest that is read.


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
    payload = await post_texts(transport, path, body, model, request)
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
