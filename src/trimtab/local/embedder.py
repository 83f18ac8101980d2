"""`Embedder`: texts in, vectors out."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from trimtab.core.embeddings import EmbeddingRequest, check_dimensions, check_truncate, shortened_to
from trimtab.errors import ModelError, bad_field
from trimtab.local.encoder import Encoder, TokenizedTexts
from trimtab.local.engines.embedding import EmbeddingEngine, open_embedding_engine
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.loading import name_of

# Every model has these two prompts, if only empty ones. Other providers have other names for them.
_USUAL_PROMPTS = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage", "retrieval.passage"), "document"),
}


def load_embedder(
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
) -> Embedder:
    """Load a sentence-transformers checkpoint, or an embedding model's GGUF file.

    `truncate` cuts a text that is past the context, unless a call says not to. The other options are those of `load`.
    """
    check_truncate(truncate)
    slots = 1  # It keeps no cache.
    options = EngineOptions(engine, slots, context, threads, repeatable, device, dtype, trust_remote_code)
    source = os.fspath(model)
    return Embedder(open_embedding_engine(source, options), name_of(source), truncate=truncate)


class Embedder(Encoder):
    def __init__(self, engine: EmbeddingEngine, name: str, *, truncate: bool = False) -> None:
        if engine.pair_form:
            raise ModelError(f"{name} is not an embedding model: it ranks, so use load_reranker")
        super().__init__(engine, name, truncate=truncate)
        try:
            width = self._through_layers(np.ones((1, engine.dimensions), np.float32)).shape[1]
        except ValueError:
            raise ModelError(f"the layers of {name} do not fit its vectors of {engine.dimensions} values") from None
        self.dimensions = min(width, self._recipe.truncate_dim or width)
        markers = engine.tokenize("")
        self._opening_markers = sum(takewhile(bool, map(operator.eq, markers, engine.tokenize("a"))))
        self._closing_markers = len(markers) - self._opening_markers

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        truncate: bool | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
    ) -> NDArray[np.float32]:
        """A vector for a text, or a row for each of a list. docs/library.md describes each option."""
        if not isinstance(texts, Iterable):
            raise bad_field("texts", texts, "must be a string or a list of strings")
        listed = [texts] if isinstance(texts, str) else list(texts)
        request = EmbeddingRequest(listed, "texts", truncate, dimensions, normalize=normalize, prompt_name=prompt_name)
        passes = self.passes(request, self.tokenize(request))
        vectors = np.concatenate([np.empty((0, dimensions or self.dimensions), np.float32), *passes])
        return vectors[0] if isinstance(texts, str) else vectors

    def tokenize(self, request: EmbeddingRequest) -> TokenizedTexts:
        check_dimensions(request.dimensions, self.dimensions)
        self._check(request, least_tokens=self._opening_markers + self._closing_markers + 1)
        prompt = self._prompt(request)
        prompt_length = (
            len(self._tokens_of(self.engine.tokenize, prompt)) - min(self._closing_markers, 1) if prompt else 0
        )
        pooling = self._recipe.pooling
        unpooled = prompt_length if pooling and not pooling.includes_prompt else 0
        texts = []
        for index, text in enumerate(request.texts):
            where = f"{request.field}[{index}]"
            if not isinstance(text, str):
                raise bad_field(where, text, "must be a string")
            texts.append(self._fitted(prompt + text, where, request))
            if len(texts[-1]) <= unpooled:
                raise bad_field(where, text, "comes to no tokens")
        return TokenizedTexts(texts, prompt_length)

    def _prompt(self, request: EmbeddingRequest) -> str:
        prompts = self._recipe.prompts
        name = self._recipe.default_prompt_name if request.prompt_name is None else request.prompt_name
        if name is None:
            return ""
        if name not in (*prompts, *_USUAL_PROMPTS):
            names = ", ".join(dict.fromkeys(("query", "document", *prompts)))
            raise request.bad_option("prompt_name", f"must name one of this model's prompts: {names}")
        return prompts[name] if name in prompts else prompts.get(_USUAL_PROMPTS[name], "")

    def _fitted(self, text: str, where: str, request: EmbeddingRequest) -> list[int]:
        """The text's tokens. A cut keeps the markers at both ends."""
        most = request.max_tokens or self.context
        cuts_left = self._cuts_left(request)
        tokens, is_whole = self._enough_tokens(self.engine.tokenize, text, from_the_end=cuts_left)
        if len(tokens) <= most:
            return tokens
        self._check_may_cut(request, where, len(tokens) if is_whole else None)
        start = self._opening_markers if cuts_left else most - self._closing_markers
        return tokens[:start] + tokens[start + len(tokens) - most :]

    def _through_layers(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        for layer in self._recipe.layers:
            vectors = layer(vectors)
        return vectors

    def _finished(self, pooled: NDArray[np.float32], request: EmbeddingRequest) -> NDArray[np.float32]:
        """sentence-transformers cuts to `truncate_dim` last. What a request asks for is cut first, and scaled after."""
        vectors = self._through_layers(pooled)
        normalize = self._normalizes(request)
        if request.dimensions or request.normalize:
            return shortened_to(vectors, request.dimensions or self.dimensions, normalize=normalize)
        return shortened_to(vectors, None, normalize=normalize)[:, : self.dimensions]
