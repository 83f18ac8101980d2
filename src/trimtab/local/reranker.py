"""`Reranker`: a query and documents in, a score for each out."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from trimtab.core.embeddings import EmbeddingRequest, check_truncate
from trimtab.core.reranking import RerankRequest, sigmoid
from trimtab.errors import ModelError, RequestError, bad_field
from trimtab.local.encoder import Encoder, TokenizedTexts
from trimtab.local.engines.embedding import EmbeddingEngine, open_embedding_engine
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.loading import name_of


def load_reranker(
    model: str | os.PathLike[str],
    *,
    engine: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    repeatable: bool = True,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    truncate: bool = False,
) -> Reranker:
    """Load a cross-encoder's checkpoint, or a GGUF file with rank pooling. The options are `load_embedder`'s."""
    check_truncate(truncate)
    slots = 1  # It keeps no cache.
    options = EngineOptions(engine, slots, context, threads, repeatable, device, dtype, trust_remote_code)
    source = os.fspath(model)
    return Reranker(open_embedding_engine(source, options), name_of(source), truncate=truncate)


class Reranker(Encoder):
    def __init__(self, engine: EmbeddingEngine, name: str, *, truncate: bool = False) -> None:
        if engine.pair_form is None:
            raise ModelError(f"{name} is not a reranker: it embeds, so use load_embedder")
        super().__init__(engine, name, truncate=truncate)
        self._form = engine.pair_form
        self._least_tokens = self._form.markers + 2
        if self.context < self._least_tokens:
            raise bad_field("context", self.context, f"must be at least {self._least_tokens}, for one pair")

    def score(
        self, query: str, documents: Iterable[str], *, truncate: bool | None = None, normalize: bool | None = None
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. docs/library.md describes each option."""
        if isinstance(documents, str) or not isinstance(documents, Iterable):
            raise bad_field("documents", documents, "must be a list of strings")
        request = RerankRequest(list(documents), "documents", truncate, normalize=normalize, query=query)
        return np.concatenate([np.empty((0, 1), np.float32), *self.passes(request, self.tokenize(request))])[:, 0]

    def tokenize(self, request: EmbeddingRequest) -> TokenizedTexts:
        if not isinstance(request, RerankRequest):
            raise RequestError(f"{self.name} is a reranker, and gives no vectors; use /v1/rerank", param="model")
        self._check(request, self._least_tokens)
        room = (request.max_tokens or self.context) - self._form.markers
        left = self._cuts_left(request)
        query, query_is_whole = self._read(request.query, "query", from_the_end=left)
        pairs = []
        for index, text in enumerate(request.texts):
            where = f"{request.field}[{index}]"
            document, is_whole = self._read(text, where, from_the_end=left)
            document = _cut(document, request.max_document_tokens or len(document), left=left)
            lengths = len(query), len(document)
            if sum(lengths) > room:
                count = sum(lengths) + self._form.markers if query_is_whole and is_whole else None
                self._check_may_cut(request, where, count, beside=" with the query")
                lengths = _longest_first(*lengths, room)
            pairs.append(self._form.joined(_cut(query, lengths[0], left=left), _cut(document, lengths[1], left=left)))
        return TokenizedTexts(pairs)

    def _read(self, text: object, where: str, *, from_the_end: bool) -> tuple[list[int], bool]:
        if not isinstance(text, str):
            raise bad_field(where, text, "must be a string")
        return self._enough_tokens(self._form.tokenize, text, from_the_end=from_the_end)

    def _finished(self, pooled: NDArray[np.float32], request: EmbeddingRequest) -> NDArray[np.float32]:
        return sigmoid(pooled) if self._normalizes(request) else pooled


def _longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """As CrossEncoder cuts: the shorter text keeps up to half of the room, and the longer has the rest."""
    shorter = min(query, document, room // 2)
    return (shorter, room - shorter) if query <= document else (room - shorter, shorter)


def _cut(tokens: list[int], most: int, *, left: bool) -> list[int]:
    return tokens[max(len(tokens) - most, 0) :] if left else tokens[:most]
