"""A server's models: one that is always there, or several that are loaded on demand and unloaded when idle."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import logging
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from trimtab.apis.route import ServedModel
from trimtab.core.durations import FOREVER, seconds_in
from trimtab.errors import (
    ModelError,
    OverloadedError,
    RequestError,
    TrimtabError,
    UnavailableError,
    WeightsChangedError,
    brief,
)
from trimtab.server.backend import Backend
from trimtab.server.limits import Limits, flag_for

_log = logging.getLogger(__name__)


class OneModel:
    """It stands in for a `ModelPool`. It answers to any name, and is never unloaded."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._lost_its_weights = False

    def listing(self) -> Sequence[ServedModel]:
        return [self._backend.served]

    def named(self, name: str | None) -> ServedModel:
        return self._backend.served

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: object) -> AsyncIterator[Backend]:
        try:
            yield self._backend
        except WeightsChangedError:
            self._lost_its_weights = True
            raise

    async def unload(self, name: str | None) -> None:
        pass

    def gauges(self) -> Mapping[str, Mapping[str, float]]:
        failure = {"failed": 1} if self._lost_its_weights else {}
        return {self._backend.served.name: {**self._backend.gauges(), **failure}}

    async def start(self) -> None:
        await self._backend.start()

    async def ready(self) -> bool:
        return not self._lost_its_weights and await self._backend.ready()

    async def close(self) -> None:
        await self._backend.close()


@dataclass(frozen=True)
class Loadable:
    """Entering `opened()` loads the model, and leaving it frees it."""

    served: ServedModel  # What is known before that.
    opened: Callable[[], AbstractAsyncContextManager[Backend]]
    keep_alive: float
    at_start: bool = False  # Whether to load it before any request.


class _Residency:
    """One model's time in memory: from the first request that needs it, through its load, to its unloading."""

    def __init__(self, model: Loadable, load: Callable[[_Residency], Awaitable[None]]) -> None:
        self.model = model
        self.name = model.served.name
        self.keep_alive = model.keep_alive
        self.backend: Backend | None = None
        self.resources = AsyncExitStack()
        self.users = 0  # Requests that use it, or wait for it.
        self.idle = asyncio.Event()
        self.last_used = time.time()
        self.timer: asyncio.TimerHandle | None = None
        self.loading = asyncio.ensure_future(load(self))
        self.leaving: asyncio.Task[None] | None = None

    @property
    def expires(self) -> float:
        """Unix time."""
        return (time.time() if self.users else self.last_used) + self.keep_alive


class ModelPool:
    """At most `most_loaded` models are in memory, and no request is ever cut short to make room."""

    def __init__(self, models: Sequence[Loadable], most_loaded: int, limits: Limits) -> None:
        self._models = {model.served.name: model for model in models}
        self._described = {model.served.name: model.served for model in models}  # As last seen.
        self._most_loaded = most_loaded
        self._limits = limits
        self._current: dict[str, _Residency] = {}  # Those that take new requests, loaded or not yet.
        self._in_memory: list[_Residency] = []  # Loaded, leaving or not.
        self._one_load = asyncio.Lock()
        # The seconds of each model's earlier loads, so that no counter falls.
        self._spent: dict[str, dict[str, float]] = {name: {} for name in self._models}

    def listing(self) -> Sequence[ServedModel]:
        """Every model, without loading any. The first is the default."""
        loaded = {
            residency.name: replace(residency.backend.served, expires=residency.expires)
            for residency in self._in_memory
            if residency.backend
        }
        return list((self._described | loaded).values())

    def named(self, name: str | None) -> ServedModel:
        """The one that answers for a body's `model`, without loading it."""
        models = self.listing()
        if name is None or len(models) == 1:
            return models[0]
        exact = [model for model in models if model.name == name]
        tagged = [model for model in models if f"{model.name}:latest" == name]
        matches = exact or tagged or [model for model in models if model.answers_to(name)]
        if len(matches) == 1:  # Two names may differ only in case.
            return matches[0]
        message = f"the model {brief(name)} was not found; this server has {', '.join(self._models)}"
        raise RequestError(message, param="model", code="model_not_found", status=404)

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: object) -> AsyncIterator[Backend]:
        """Its backend, which stays loaded meanwhile, and then for as long as a body's `keep_alive` says."""
        name = self.named(name).name
        seconds = None if keep_alive is None else seconds_in(keep_alive, "keep_alive")
        if name not in self._current:
            self._current[name] = _Residency(self._models[name], self._load)
        residency = self._current[name]
        if residency.backend is None and residency.users >= self._limits.queue:
            raise OverloadedError(f"{residency.users} requests wait for {name} to load ({flag_for('queue')})")
        if seconds is not None:
            residency.keep_alive = seconds
        self._enter(residency)
        try:
            await asyncio.shield(residency.loading)
            assert residency.backend
            yield residency.backend
        except WeightsChangedError:
            self._retire(residency)  # The next request loads what the file holds then.
            raise
        finally:
            self._leave(residency)

    async def unload(self, name: str | None) -> None:
        """As soon as its requests have ended."""
        residency = self._current.get(self.named(name).name)
        if residency and residency.users:
            residency.keep_alive = 0
        elif residency:
            await asyncio.shield(self._retire(residency))

    def gauges(self) -> Mapping[str, Mapping[str, float]]:
        """By model."""
        gauges = {name: {"loaded": 0, "waiting": 0, "running": 0, **spent} for name, spent in self._spent.items()}
        for residency in self._in_memory:
            if residency.backend:
                spent = self._spent[residency.name]
                now = {key: spent.get(key, 0) + value for key, value in residency.backend.gauges().items()}
                gauges[residency.name] |= {"loaded": 1, **now}
        for residency in self._current.values():
            if residency.backend is None:
                gauges[residency.name]["waiting"] += residency.users
        return gauges

    async def start(self) -> None:
        try:
            for name in [name for name, model in self._models.items() if model.at_start]:
                async with self.using(name, None):
                    pass
        except ModelError:
            await self.close()
            raise

    async def ready(self) -> bool:
        return all([await residency.backend.ready() for residency in list(self._current.values()) if residency.backend])

    async def close(self) -> None:
        residencies = {*self._current.values(), *self._in_memory}
        for residency in residencies:
            residency.loading.cancel()
            residency.idle.set()
        await asyncio.gather(*map(self._retire, residencies))

    def _enter(self, residency: _Residency) -> None:
        residency.users += 1
        residency.idle.clear()
        if residency.timer:
            residency.timer.cancel()

    def _leave(self, residency: _Residency) -> None:
        residency.users -= 1
        residency.last_used = time.time()
        if residency.users:
            return
        residency.idle.set()
        if residency.keep_alive != FOREVER and not residency.leaving:
            residency.timer = asyncio.get_running_loop().call_later(residency.keep_alive, self._retire, residency)

    async def _load(self, residency: _Residency) -> None:
        try:
            async with self._one_load:
                await self._make_room_for(residency)
                began = time.monotonic()
                residency.backend = backend = await residency.resources.enter_async_context(residency.model.opened())
                self._in_memory.append(residency)
        except asyncio.CancelledError:
            raise UnavailableError("the server shut down before the model was loaded") from None
        except Exception as error:
            self._retire(residency)  # The next request tries again.
            _log.error("Loading %s failed: %s", residency.name, error, exc_info=not isinstance(error, TrimtabError))
            raise ModelError(f"the model {residency.name} failed to load; the server's log says why") from None
        self._described[residency.name] = replace(backend.served, loaded=False, tokenizer=None, local=None)
        _log.info("Loaded %s in %.1f s", residency.name, time.monotonic() - began)

    async def _make_room_for(self, newcomer: _Residency) -> None:
        """A model that is chosen to go takes no new request, or steady traffic would keep the newcomer out for ever."""
        for residency in [residency for residency in self._in_memory if residency.name == newcomer.name]:
            await asyncio.shield(self._retire(residency))
        while len(self._in_memory) >= self._most_loaded:
            residency = min(
                self._in_memory, key=lambda residency: (residency.users > 0, not residency.leaving, residency.last_used)
            )
            await asyncio.shield(self._retire(residency))

    def _retire(self, residency: _Residency) -> asyncio.Task[None]:
        if residency.leaving is None:
            del self._current[residency.name]
            residency.leaving = asyncio.create_task(self._free(residency))
        return residency.leaving

    async def _free(self, residency: _Residency) -> None:
        await residency.idle.wait()
        await asyncio.gather(residency.loading, return_exceptions=True)
        if residency.timer:
            residency.timer.cancel()
        if residency.backend:
            try:
                await residency.resources.aclose()
                totals = self.gauges()[residency.name].items()
                self._spent[residency.name] = {key: value for key, value in totals if key.endswith("_seconds")}
                residency.backend = None
                await asyncio.to_thread(_return_memory)
            finally:
                self._in_memory.remove(residency)
            _log.info("Unloaded %s", residency.name)


def _return_memory() -> None:
    """Reference cycles hold a closed model's vocabulary and caches, and glibc keeps freed pages until it is asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
