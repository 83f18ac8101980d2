"""`Encoder`: what `Embedder` and `Reranker` share. Each reads a whole text in one pass, and keeps nothing of it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from trimtab.core.embeddings import EmbeddingRequest
from trimtab.core.fingerprint import digest
from trimtab.errors import GenerationError, RequestError, UnavailableError
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.embedding import EmbeddingEngine
from trimtab.local.fingerprint import engine_setup

_FIRST_READING = 256  # Characters for each token of the context. Only white space is packed more densely.


class TokenizedTexts(NamedTuple):
    texts: list[list[int]]
    prompt_length: int = 0  # How many tokens of each are the opening marker and the prompt.


class Encoder(ABC):
    """For any number of threads, which take turns. Close it, or use it in a `with` block.

    `engine`, `setup`, `tokenize` and `passes` are for Trimtab's own server, and may change in any release.
    """

    def __init__(self, engine: EmbeddingEngine, name: str, *, truncate: bool = False) -> None:
        self.name = name
        self.engine = engine
        self.context = engine.context
        self.setup = engine_setup(engine.info, engine.runtime, engine.context) | {
            "repeatability": "batch-invariant" if engine.batch_size == 1 else "none",
            "recipe": digest(list(map(hash_of, engine.recipe.files))),
        }
        self._recipe = engine.recipe
        self._truncates = truncate
        self._lock = threading.Lock()
        self._closed = False

    @abstractmethod
    def tokenize(self, request: EmbeddingRequest) -> TokenizedTexts:
        """Raises whatever the request would be refused for."""

    def passes(self, request: EmbeddingRequest, tokenized: TokenizedTexts) -> Iterator[NDArray[np.float32]]:
        """A row for each text, from one forward pass at a time."""
        texts, prompt_length = tokenized
        for start in range(0, len(texts), self.engine.batch_size):
            with self._lock:
                self._check_open()
                pooled = self.engine.embed(texts[start : start + self.engine.batch_size], prompt_length)
            if not np.isfinite(pooled).all():
                raise GenerationError("the model gave a vector that is not made of numbers")
            yield self._finished(pooled, request)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _finished(self, pooled: NDArray[np.float32], request: EmbeddingRequest) -> NDArray[np.float32]: ...

    def _check(self, request: EmbeddingRequest, least_tokens: int) -> None:
        for option in ("truncate", "normalize"):
            if not isinstance(getattr(request, option), bool | None):
                raise request.bad_option(option, "must be true or false")
        if request.max_tokens is not None and not least_tokens <= request.max_tokens <= self.context:
            rule = f"must be from {least_tokens} to the context, which is {self.context}"
            raise request.bad_option("max_tokens", rule)

    def _normalizes(self, request: EmbeddingRequest) -> bool:
        return self._recipe.normalizes if request.normalize is None else request.normalize

    def _cuts_left(self, request: EmbeddingRequest) -> bool:
        return (request.cut_side or self._recipe.cut_side) == "left"

    def _check_may_cut(self, request: EmbeddingRequest, where: str, count: int | None, beside: str = "") -> None:
        """`count` is None for a text that was not read to its end."""
        if not (self._truncates if request.truncate is None else request.truncate):
            size = f"{count or f'more than {self.context}'} tokens{beside}"
            message = f"{where} has {size}, and this model's maximum context length is {self.context} tokens"
            raise RequestError(f"{message}; split it, or set truncate", param=where, code="context_length_exceeded")

    def _enough_tokens(
        self, tokenize: Callable[[str], list[int]], text: str, *, from_the_end: bool
    ) -> tuple[list[int], bool]:
        """Of the whole text, or of a part that is well past the context; and whether it was the whole."""
        size = self.context * _FIRST_READING
        while size < len(text):
            tokens = self._tokens_of(tokenize, text[-size:] if from_the_end else text[:size])
            if len(tokens) > 2 * self.context:
                return tokens, False
            size *= 4
        return self._tokens_of(tokenize, text), True

    def _tokens_of(self, tokenize: Callable[[str], list[int]], text: str) -> list[int]:
        readable = text.encode(errors="replace").decode()  # It may hold half a surrogate pair.
        with self._lock:
            self._check_open()
            return tokenize(readable)

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("the model is closed")
