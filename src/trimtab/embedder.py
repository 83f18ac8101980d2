"""`Embedder`: texts in, unit vectors out."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trimtab.core.embeddings import check_dimensions, shortened_to
from trimtab.core.fingerprint import engine_setup
from trimtab.engines.embedding import open_embedding_engine
from trimtab.engines.embedding.protocol import EmbeddingEngine
from trimtab.engines.protocol import EngineOptions
from trimtab.errors import GenerationError, RequestError, UnavailableError, bad_field
from trimtab.loading import name_of

# No tokenizer packs this many characters into a token on average, so the rest of a text need not be read.
_CHARACTERS_PER_TOKEN = 256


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
) -> Embedder:
    """Load a sentence-transformers checkpoint, or an embedding model's GGUF file. The options are those of `load`."""
    options = EngineOptions(
        engine=engine,
        context=context,
        threads=threads,
        repeatable=repeatable,
        device=device,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
    )
    source = os.fspath(model)
    return Embedder(open_embedding_engine(source, options), name_of(source))


class Embedder:
    """For any number of threads, which take turns. Close it, or use it in a `with` block.

    `engine`, `setup`, `tokenize` and `passes` are for Trimtab's own server, and may change in any release.
    """

    def __init__(self, engine: EmbeddingEngine, name: str) -> None:
        self.name = name
        self.engine = engine
        self.context = engine.context
        self.dimensions = engine.dimensions
        self.setup = engine_setup(engine.info, engine.runtime, engine.context)
        self.setup["repeatability"] = "batch-invariant" if engine.batch_size == 1 else "none"
        self._lock = threading.Lock()
        self._closed = False
        self._has_end_marker = engine.tokenize("a")[-1:] == engine.tokenize("")[-1:]

    def embed(
        self, texts: str | Iterable[str], *, truncate: bool = False, dimensions: int | None = None
    ) -> NDArray[np.float32]:
        """A vector for a text, or a row for each of a list.

        A text past the context is refused, or cut if `truncate` is set. `dimensions` keeps each vector's first values.
        """
        if isinstance(texts, str):
            vector: NDArray[np.float32] = self.embed([texts], truncate=truncate, dimensions=dimensions)[0]
            return vector
        if not isinstance(texts, Iterable):
            raise bad_field("texts", texts, "must be a string or a list of strings")
        check_dimensions(dimensions, self.dimensions)
        tokens = self.tokenize(texts, "texts", truncate=truncate)
        none = np.empty((0, dimensions or self.dimensions), np.float32)
        return np.concatenate([none, *self.passes(tokens, dimensions)])

    def tokenize(self, texts: Iterable[str], where: str, *, truncate: bool) -> list[list[int]]:
        return [self._tokenize(text, f"{where}[{index}]", truncate=truncate) for index, text in enumerate(texts)]

    def _tokenize(self, text: str, where: str, *, truncate: bool) -> list[int]:
        if not isinstance(text, str):
            raise bad_field(where, text, "must be a string")
        most_characters = self.context * _CHARACTERS_PER_TOKEN
        readable = text[:most_characters].encode(errors="replace").decode()  # It may hold half a surrogate pair.
        with self._lock:
            self._check_open()
            tokens = self.engine.tokenize(readable)
        if not tokens:
            raise bad_field(where, text, "comes to no tokens")
        if not truncate and (len(tokens) > self.context or len(text) > most_characters):
            size = f"{len(text)} characters" if len(text) > most_characters else f"{len(tokens)} tokens"
            message = f"{where} has {size}, and this model's maximum context length is {self.context} tokens"
            raise RequestError(f"{message}; split it, or set truncate", param=where, code="context_length_exceeded")
        if len(tokens) > self.context and self._has_end_marker:
            return [*tokens[: self.context - 1], tokens[-1]]
        return tokens[: self.context]

    def passes(self, texts: Sequence[Sequence[int]], dimensions: int | None) -> Iterator[NDArray[np.float32]]:
        """The vectors, from one forward pass at a time."""
        for start in range(0, len(texts), self.engine.batch_size):
            with self._lock:
                self._check_open()
                vectors = self.engine.embed(texts[start : start + self.engine.batch_size])
            if not np.isfinite(vectors).all():
                raise GenerationError("the model gave a vector that is not made of numbers")
            yield shortened_to(vectors, dimensions)

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise UnavailableError("the model is closed")
