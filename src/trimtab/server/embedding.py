"""A local embedding model or reranker as a backend."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from concurrent.futures import Executor

import numpy as np

from trimtab.apis.route import Call, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.errors import OverloadedError, RequestError
from trimtab.local.embedder import Embedder
from trimtab.local.encoder import Encoder
from trimtab.local.engines.turns import TURN_SECONDS
from trimtab.server.backend import Batch
from trimtab.server.limits import Limits, flag_for


class EmbeddingBackend:
    """Forward passes run on `engine_thread`, where requests and other models take turns. The caller closes both."""

    def __init__(self, encoder: Encoder, engine_thread: Executor, limits: Limits, *, strict: bool = False) -> None:
        self._encoder = encoder
        self._engine_thread = engine_thread
        self._limits = limits
        self._one_turn = asyncio.Lock()  # Or another model would wait for a turn of each request.
        self._requests = 0
        self._engine_seconds = 0.0
        self.served = ServedModel(
            encoder.name,
            kind="embedding" if isinstance(encoder, Embedder) else "reranker",
            context=encoder.context,
            engine=encoder.engine.name,
            info=encoder.engine.info,
            created=int(time.time()),
            size=encoder.engine.info.size,
            gpu_share=encoder.engine.runtime.gpu_share,
            strict=strict,
            dimensions=encoder.dimensions if isinstance(encoder, Embedder) else 0,
            setup=encoder.setup,
        )

    async def start(self) -> None:
        pass

    async def ready(self) -> bool:
        return True

    def generate(self, call: Call) -> AsyncGenerator[Batch, None]:
        what, path = (
            ("a reranker", "rerank") if self.served.kind == "reranker" else ("an embedding model", "embeddings")
        )
        raise RequestError(f"{self.served.name} is {what}, and does not generate text; use /v1/{path}", param="model")

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        if self._requests >= self._limits.queue:
            raise OverloadedError(f"the queue is full, at {self._limits.queue} requests ({flag_for('queue')})")
        self._requests += 1
        try:
            tokenized = await asyncio.to_thread(self._encoder.tokenize, request)
            passes = self._encoder.passes(request, tokenized)
            rows = []

            def take_turn() -> bool:
                """Returns whether there may be more to do."""
                began = time.monotonic()
                try:
                    for vectors in passes:
                        rows.append(vectors)
                        if time.monotonic() - began > TURN_SECONDS:
                            return True
                    return False
                finally:
                    self._engine_seconds += time.monotonic() - began

            has_more = True
            while has_more:
                async with self._one_turn:
                    has_more = await asyncio.wrap_future(self._engine_thread.submit(take_turn))
        finally:
            self._requests -= 1
        vectors = np.concatenate(rows) if rows else np.empty((0, 1), np.float32)  # A search may find nothing to rank.
        return Embeddings(vectors, sum(map(len, tokenized.texts)))

    def gauges(self) -> Mapping[str, float]:
        running = min(self._requests, 1)
        return {"waiting": self._requests - running, "running": running, "engine_seconds": self._engine_seconds}

    async def close(self) -> None:
        pass
