"""What all of a server's exchanges share: its models, its limits, and who may call it."""

from __future__ import annotations

import asyncio
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING

from trimtab.apis.callers import take_caller
from trimtab.apis.route import Host
from trimtab.apis.store import Storage, Store
from trimtab.core.callers import Caller
from trimtab.server.access import Access
from trimtab.server.backend import Backend
from trimtab.server.bodies import Uploads
from trimtab.server.limits import Limits
from trimtab.server.metrics import Metrics
from trimtab.server.pool import ModelPool, OneModel

if TYPE_CHECKING:
    from trimtab.server.recording import Recorder


@dataclass
class Service:
    backend: InitVar[Backend | ModelPool]
    limits: Limits = field(default_factory=Limits)
    access: Access = field(default_factory=Access)
    log_prompts: bool = False
    recorder: Recorder | None = None
    stores_responses: bool = True

    def __post_init__(self, backend: Backend | ModelPool) -> None:
        self.models = backend if isinstance(backend, ModelPool) else OneModel(backend)
        self.metrics = Metrics(self.models.gauges, by_model=len(self.models.listing()) > 1)
        self.uploads = Uploads(self.limits)
        self._storage = Storage(self.limits.stored_bytes) if self.stores_responses else None
        self.draining = False
        self.generating: set[asyncio.Task[None]] = set()

    def host_for(self, caller: Caller, *, has_body: bool) -> Host:
        """A request without a body has no field for its end user, and so acts for any of its tenant's."""
        store = Store(self._storage, caller, any_user=not (has_body or caller.user)) if self._storage else None
        return Host(self.limits.enforce, self.models.listing, store, caller, vars(self.limits))

    def keeps_apart(self, caller: Caller) -> bool:
        """Whether a salt, an end user or one of several keys tells it from the server's other callers."""
        keys = self.access.api_keys
        return bool(caller.user) or caller.tenant != take_caller({}, keys[0] if len(keys) == 1 else "").tenant

    def abort(self) -> None:
        """End every unfinished reply with an error."""
        for task in self.generating:
            task.cancel()
