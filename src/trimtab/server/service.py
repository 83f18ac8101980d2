"""What all of a server's exchanges share: its models, its limits, and who may call it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from trimtab.apis.route import Host, ServedModel
from trimtab.server.access import Access
from trimtab.server.backend import Backend
from trimtab.server.bodies import Uploads
from trimtab.server.limits import Limits
from trimtab.server.metrics import Metrics


@dataclass
class Service:
    backend: Backend
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    log_prompts: bool = False

    def __post_init__(self) -> None:
        self.metrics = Metrics(self.backend.gauges)
        self.uploads = Uploads(self.limits)
        self.host = Host(self.limits.hold, self.models)
        self.draining = False
        self.generating: set[asyncio.Task[None]] = set()

    def models(self) -> Sequence[ServedModel]:
        """Every model that is served, without loading any. The first is the default."""
        return [self.backend.served]

    @asynccontextmanager
    async def backend_for(self, model: str | None) -> AsyncIterator[Backend]:
        """The backend that answers for a body's `model`, for as long as its reply takes."""
        yield self.backend

    def abort(self) -> None:
        """End every unfinished reply with an error."""
        for task in self.generating:
            task.cancel()
