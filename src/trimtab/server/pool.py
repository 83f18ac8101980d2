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
from typing import NamedTuple

from trimtab.apis.route import ServedModel
from trimtab.core.durations import FOREVER, seconds_in
from trimtab.core.models import ModelKind
from trimtab.errors import (
    ModelError,
    NoRoomError,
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

    def named(self, name: str | None, kind: ModelKind | None = None) -> ServedModel:
        return self._backend.served

    def is_ready(self, name: str) -> bool:
        return True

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


class Prepared(NamedTuple):
    """A model that has been fetched and checked. Entering `opened()` loads it, and leaving frees it."""

    fits: Callable[[], bool]  # Whether there is the memory for it now.
    opened: Callable[[], AbstractAsyncContextManager[Backend]]


@dataclass(frozen=True)
class Loadable:
    served: ServedModel  # What is known before it is loaded.
    prepare: Callable[[], Awaitable[Prepared]]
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
        self.users: list[float] = []  # When each request arrived that uses it, or waits for it.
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
    """As many models are loaded as fit the memory, up to `most_loaded`. No request is ever cut short to make room."""

    def __init__(self, models: Sequence[Loadable], most_loaded: int, limits: Limits) -> None:
        self._models = {model.served.name: model for model in models}
        self._described = {model.served.name: model.served for model in models}  # As last seen.
        self._most_loaded = most_loaded
        self._limits = limits
        self._current: dict[str, _Residency] = {}  # Those that take new requests, loaded or not yet.
        self._in_memory: list[_Residency] = []  # Loaded, leaving or not.
        self._one_load = asyncio.Lock()
        self._changed = asyncio.Event()  # A request has ended, or a model has come or gone.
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

    def named(self, name: str | None, kind: ModelKind | None = None) -> ServedModel:
        """The one that answers for a body's `model`, without loading it. By default, the first of the `kind`."""
        models = self.listing()
        if name is None or len(models) == 1:
            return next((model for model in models if model.kind == kind), models[0])
        exact = [model for model in models if model.name == name]
        tagged = [model for model in models if f"{model.name}:latest" == name]
        matches = exact or tagged or [model for model in models if model.answers_to(name)]
        matches = matches or [model for model in models if model.adapter_named(name)]
        if len(matches) == 1:  # Two names may differ only in case.
            return matches[0]
        names = [each for model in models for each in (model.name, *model.adapters)]
        message = f"the model {brief(name)} was not found; this server has {', '.join(names)}"
        raise RequestError(message, param="model", code="model_not_found", status=404)

    def is_ready(self, name: str) -> bool:
        """Whether a request for it would wait for no load."""
        return name in self._current and self._current[name].backend is not None

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: object) -> AsyncIterator[Backend]:
        """Its backend, which stays loaded meanwhile, and then for as long as a body's `keep_alive` says."""
        name = self.named(name).name
        seconds = None if keep_alive is None else seconds_in(keep_alive, "keep_alive")
        if name not in self._current:
            self._current[name] = _Residency(self._models[name], self._load)
        residency = self._current[name]
        if residency.backend is None and len(residency.users) >= self._limits.queue:
            raise OverloadedError(f"{len(residency.users)} requests wait for {name} to load ({flag_for('queue')})")
        if seconds is not None:
            residency.keep_alive = seconds
        arrival = self._enter(residency)
        try:
            await asyncio.shield(residency.loading)
            assert residency.backend
            yield residency.backend
        except WeightsChangedError:
            self._retire(residency)  # The next request loads what the file holds then.
            raise
        finally:
            self._leave(residency, arrival)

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
                gauges[residency.name]["waiting"] += len(residency.users)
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

    def _enter(self, residency: _Residency) -> float:
        arrival = time.monotonic()
        residency.users.append(arrival)
        residency.idle.clear()
        if residency.timer:
            residency.timer.cancel()
        return arrival

    def _leave(self, residency: _Residency, arrival: float) -> None:
        residency.users.remove(arrival)
        residency.last_used = time.time()
        self._changed.set()
        if residency.users:
            return
        residency.idle.set()
        if residency.keep_alive != FOREVER and not residency.leaving:
            residency.timer = asyncio.get_running_loop().call_later(residency.keep_alive, self._retire, residency)

    async def _load(self, residency: _Residency) -> None:
        began = time.monotonic()
        try:
            backend = await self._open_once_there_is_room(residency)
        except asyncio.CancelledError:
            raise UnavailableError("the server shut down before the model was loaded") from None
        except Exception as error:
            self._retire(residency)  # The next request tries again.
            _log.error("Loading %s failed: %s", residency.name, error, exc_info=not isinstance(error, TrimtabError))
            if isinstance(error, NoRoomError):
                raise NoRoomError(f"{residency.name} cannot be loaded: {error}") from None
            raise ModelError(f"the model {residency.name} failed to load; the server's log says why") from None
        if backend is None:
            self._retire(residency)
            return
        self._described[residency.name] = replace(backend.served, loaded=False, tokenizer=None, local=None)
        _log.info("Loaded %s in %.1f s", residency.name, time.monotonic() - began)

    async def _open_once_there_is_room(self, newcomer: _Residency) -> Backend | None:
        """None if its requests have left meanwhile. While it is fetched, or waits for room, other models may load."""
        prepared = None
        waits_since = None
        while True:
            try:
                prepared = prepared or await newcomer.model.prepare()
                async with self._one_load:
                    if self._has_room_for(newcomer, prepared):
                        newcomer.backend = await newcomer.resources.enter_async_context(prepared.opened())
                        self._in_memory.append(newcomer)
                        self._changed.set()
                        return newcomer.backend
            except NoRoomError as error:  # For its import, or since another program has taken memory.
                if not (error.fits_alone and self._in_memory):
                    raise
            if not newcomer.users:
                return None
            waits_since = waits_since or time.monotonic()
            if chosen := self._next_to_go(newcomer, waits_since):
                _log.info("Unloading %s to make room for %s", chosen.name, newcomer.name)
                self._retire(chosen)
            self._changed.clear()
            await self._changed.wait()

    def _has_room_for(self, newcomer: _Residency, prepared: Prepared) -> bool:
        """With nothing left to unload, loading it will say what is lacking."""
        names = [residency.name for residency in self._in_memory]
        return not names or (newcomer.name not in names and len(names) < self._most_loaded and prepared.fits())

    def _next_to_go(self, newcomer: _Residency, waits_since: float) -> _Residency | None:
        """The stalest idle model, unless room is on its way.

        A busy one goes only if all its requests came after the newcomer's: steady traffic must not keep that out.
        """
        leaving = [residency for residency in self._in_memory if residency.leaving]
        if any(not residency.users or residency.name == newcomer.name for residency in leaving):
            return None
        candidates = [residency for residency in self._in_memory if not residency.users]
        if not (candidates or leaving):
            candidates = [residency for residency in self._in_memory if min(residency.users) > waits_since]
        return min(candidates, key=lambda residency: residency.last_used, default=None)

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
                self._changed.set()
            _log.info("Unloaded %s", residency.name)


def _return_memory() -> None:
    """Reference cycles hold a closed model's vocabulary and caches, and glibc keeps freed pages until it is asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
