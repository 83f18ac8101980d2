"""What the server needs from whatever generates: a local model, or a gateway."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Protocol, TypeAlias

from trimtab.apis.route import Call, ServedModel
from trimtab.core.embeddings import EmbeddingRequest, Embeddings
from trimtab.core.events import Event, Finish, Start, Token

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
        """The values now of those of `metrics.BACKEND_METRICS` that it has."""

    async def close(self) -> None: ...


def weight(event: Event) -> int:
    """How many tokens and alternatives an event holds, as a measure of its memory. Each choice repeats an echo."""
    if isinstance(event, Finish):
        return 1
    if isinstance(event, Start):
        return max(event.knobs.n * _size(event.prompt), 1)
    return max(_size(event.tokens), 1)


def _size(tokens: Iterable[Token]) -> int:
    return sum(1 + len(token.top) + len(token.candidates) for token in tokens)
