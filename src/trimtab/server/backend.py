"""What the server needs from whatever generates: a local model, or a gateway."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Protocol, TypeAlias

from trimtab.apis.route import Call, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Delta, Event, Finish, Start

Batch: TypeAlias = list[tuple[int, Event]]  # Each event with the place of its request in the call.


class Backend(Protocol):
    @property
    def served(self) -> ServedModel:
        """Valid once `start` has returned."""

    async def start(self) -> None: ...

    async def ready(self) -> bool: ...

    def generate(self, call: Call) -> AsyncGenerator[Batch, None]:
        """An error before the first batch is an HTTP error. Closing the generator cancels the call."""

    async def embed(self, request: EmbeddingRequest) -> Embeddings: ...

    def gauges(self) -> Mapping[str, float]:
        """ "waiting" and "running" now; for a local model also "engine_seconds" and "sampling_seconds" so far."""

    async def close(self) -> None: ...


def weight(event: Event) -> int:
    """How many tokens and alternatives an event holds, as a measure of its memory. Each choice repeats an echo."""
    if isinstance(event, Finish):
        return 1
    assert isinstance(event, Start | Delta)
    tokens, copies = (event.prompt, event.knobs.n) if isinstance(event, Start) else (event.tokens, 1)
    return copies * sum(1 + len(token.top) + len(token.candidates) for token in tokens) or 1
