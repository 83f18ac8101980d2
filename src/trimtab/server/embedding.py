"""A local embedding model as a backend."""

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
from trimtab.local.worker import TURN_SECONDS
from trimtab.server.backend import Batch
from trimtab.server.limits import Limits, flag_for


class EmbeddingBackend:
    """Forward passes run on `engine_thread`, where requests and other models take turns. The caller closes both."""

    def __init__(self, embedder: Embedder, engine_thread: Executor, limits: Limits, *, strict: bool = False) -> None:
        self._embedder = embedder
        self._engine_thread = engine_thread
        self._limits = limits
        self._one_turn = asyncio.Lock()  # Or another model would wait for a turn of each request.
        self._requests = 0
        self._engine_seconds = 0.0
        self.served = ServedModel(
            embedder.name,
            context=embedder.context,
            engine=embedder.engine.name,
            info=embedder.engine.info,
            created=int(time.time()),
            size=embedder.engine.info.size,
            strict=strict,
            dimensions=embedder.dimensions,
            setup=embedder.setup,
        )

    async def start(self) -> None:
        pass

    async def ready(self) -> bool:
        return True

    def generate(self, call: Call) -> AsyncGenerator[Batch, None]:
        message = f"{self.served.name} is an embedding model, and does not generate text; use /v1/embeddings"
        raise RequestError(message, param="model")

    async def embed(self, request: EmbeddingRequest) -> Embeddings:
        if self._requests >= self._limits.queue:
            raise OverloadedError(f"the queue is full, at {self._limits.queue} requests ({flag_for('queue')})")
        self._requests += 1
        try:
            tokenized = await asyncio.to_thread(self._embedder.tokenize, request)
            passes = self._embedder.passes(request, tokenized)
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
        return Embeddings(np.concatenate(rows), sum(map(len, tokenized.texts)))

    def gauges(self) -> Mapping[str, float]:
        running = min(self._requests, 1)
        return {"waiting": self._requests - running, "running": running, "engine_seconds": self._engine_seconds}

    async def close(self) -> None:
        pass
