"""`Embedder`: texts in, vectors out."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trimtab.core.embeddings import EmbeddingRequest, check_dimensions, check_truncate, shortened_to
from trimtab.core.fingerprint import digest
from trimtab.errors import GenerationError, ModelError, RequestError, UnavailableError, bad_field
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.embedding import EmbeddingEngine, open_embedding_engine
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.fingerprint import engine_setup
from trimtab.local.loading import name_of

_FIRST_READING = 256  # Characters for each token of the context. Only white space is packed more densely.
# Every model has these two prompts, if only empty ones. Other providers have other names for them.
_USUAL_PROMPTS = {
    **dict.fromkeys(("query", "search_query", "retrieval.query"), "query"),
    **dict.fromkeys(("document", "search_document", "passage", "retrieval.passage"), "document"),
}


class TokenizedTexts(NamedTuple):
    texts: list[list[int]]
    prompt_length: int  # How many tokens of each are the opening marker and the prompt.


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


class Embedder:
    """For any number of threads, which take turns. Close it, or use it in a `with` block.

    `engine`, `setup`, `tokenize` and `passes` are for Trimtab's own server, and may change in any release.
    """

    def __init__(self, engine: EmbeddingEngine, name: str, *, truncate: bool = False) -> None:
        self.name = name
        self.engine = engine
        self.context = engine.context
        self._recipe = recipe = engine.recipe
        self._truncates = truncate
        try:
            width = self._through_layers(np.ones((1, engine.dimensions), np.float32)).shape[1]
        except ValueError:
            raise ModelError(f"the layers of {name} do not fit its vectors of {engine.dimensions} values") from None
        self.dimensions = min(width, recipe.truncate_dim or width)
        self.setup = engine_setup(engine.info, engine.runtime, engine.context) | {
            "repeatability": "batch-invariant" if engine.batch_size == 1 else "none",
            "recipe": digest(list(map(hash_of, recipe.files))),
        }
        self._lock = threading.Lock()
        self._closed = False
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
        """Raises whatever embedding would refuse."""
        self._check(request)
        prompt = self._prompt(request)
        prompt_length = len(self._tokens_of(prompt)) - min(self._closing_markers, 1) if prompt else 0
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

    def passes(self, request: EmbeddingRequest, tokenized: TokenizedTexts) -> Iterator[NDArray[np.float32]]:
        """The vectors, from one forward pass at a time."""
        texts, prompt_length = tokenized
        for start in range(0, len(texts), self.engine.batch_size):
            with self._lock:
                self._check_open()
                pooled = self.engine.embed(texts[start : start + self.engine.batch_size], prompt_length)
            if not np.isfinite(pooled).all():
                raise GenerationError("the model gave a vector that is not made of numbers")
            yield self._finished(self._through_layers(pooled), request)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, request: EmbeddingRequest) -> None:
        check_dimensions(request.dimensions, self.dimensions)
        for option in ("truncate", "normalize"):
            if not isinstance(getattr(request, option), bool | None):
                raise request.bad_option(option, "must be true or false")
        least = self._opening_markers + self._closing_markers + 1
        if request.max_tokens is not None and not least <= request.max_tokens <= self.context:
            raise request.bad_option("max_tokens", f"must be from {least} to the context, which is {self.context}")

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
        cuts_left = (request.cut_side or self._recipe.cut_side) == "left"
        tokens, is_whole = self._enough_tokens(text, from_the_end=cuts_left)
        if len(tokens) <= most:
            return tokens
        if not (self._truncates if request.truncate is None else request.truncate):
            count = len(tokens) if is_whole else f"more than {self.context}"
            message = f"{where} has {count} tokens, and this model's maximum context length is {self.context} tokens"
            raise RequestError(f"{message}; split it, or set truncate", param=where, code="context_length_exceeded")
        start = self._opening_markers if cuts_left else most - self._closing_markers
        return tokens[:start] + tokens[start + len(tokens) - most :]

    def _enough_tokens(self, text: str, *, from_the_end: bool) -> tuple[list[int], bool]:
        """Of the whole text, or of a part that is well past the context; and whether it was the whole."""
        size = self.context * _FIRST_READING
        while size < len(text):
            tokens = self._tokens_of(text[-size:] if from_the_end else text[:size])
            if len(tokens) > 2 * self.context:
                return tokens, False
            size *= 4
        return self._tokens_of(text), True

    def _tokens_of(self, text: str) -> list[int]:
        readable = text.encode(errors="replace").decode()  # It may hold half a surrogate pair.
        with self._lock:
            self._check_open()
            return self.engine.tokenize(readable)

    def _through_layers(self, vectors: NDArray[np.float32]) -> NDArray[np.float32]:
        for layer in self._recipe.layers:
            vectors = layer(vectors)
        return vectors

    def _finished(self, vectors: NDArray[np.float32], request: EmbeddingRequest) -> NDArray[np.float32]:
        """sentence-transformers cuts to `truncate_dim` last. What a request asks for is cut first, and scaled after."""
        normalize = self._recipe.normalizes if request.normalize is None else request.normalize
        if request.dimensions or request.normalize:
            return shortened_to(vectors, request.dimensions or self.dimensions, normalize=normalize)
        return shortened_to(vectors, None, normalize=normalize)[:, : self.dimensions]

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("the model is closed")
