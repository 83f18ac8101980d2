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
from typing import Protocol

from trimtab.apis.route import ServedModel
from trimtab.core.durations import FOREVER, seconds_in
from trimtab.errors import ModelError, OverloadedError, RequestError, TrimtabError, UnavailableError, brief
from trimtab.server.backend import Backend
from trimtab.server.limits import Limits, flag_for

_log = logging.getLogger(__name__)


class Models(Protocol):
    def listing(self) -> Sequence[ServedModel]:
        """Every model, without loading any. The first is the default."""

    def named(self, name: str | None) -> ServedModel:
        """The one that answers for a body's `model`, without loading it."""

    def using(self, name: str | None, keep_alive: object) -> AbstractAsyncContextManager[Backend]:
        """Its backend, which stays loaded meanwhile, and then for as long as a body's `keep_alive` says."""

    async def unload(self, name: str | None) -> None:
        """As soon as its requests have ended."""

    def gauges(self) -> Mapping[str, Mapping[str, float]]:
        """By model."""

    async def start(self) -> None: ...

    async def ready(self) -> bool: ...

    async def close(self) -> None: ...


class OneModel:
    """It answers to any name, and is never unloaded."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def listing(self) -> Sequence[ServedModel]:
        return [self._backend.served]

    def named(self, name: str | None) -> ServedModel:
        return self._backend.served

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: object) -> AsyncIterator[Backend]:
        yield self._backend

    async def unload(self, name: str | None) -> None:
        pass

    def gauges(self) -> Mapping[str, Mapping[str, float]]:
        return {self._backend.served.name: self._backend.gauges()}

    async def start(self) -> None:
        await self._backend.start()

    async def ready(self) -> bool:
        return await self._backend.ready()

    async def close(self) -> None:
        await self._backend.close()


@dataclass(frozen=True)
class Loadable:
    """Entering `opened()` loads the model, and leaving it frees it."""

    served: ServedModel  # What is known before that.
    opened: Callable[[], AbstractAsyncContextManager[Backend]]
    keep_alive: float
    at_start: bool = False  # Whether to load it before any request.


class _Stay:
    """One model's time in memory: from the first request that needs it, through its load, to its unloading."""

    def __init__(self, model: Loadable, load: Callable[[_Stay], Awaitable[None]]) -> None:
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
        self._current: dict[str, _Stay] = {}  # Those that take new requests, loaded or not yet.
        self._in_memory: list[_Stay] = []  # Loaded, leaving or not.
        self._one_load = asyncio.Lock()

    def listing(self) -> Sequence[ServedModel]:
        loaded = {
            stay.name: replace(stay.backend.served, expires=stay.expires) for stay in self._in_memory if stay.backend
        }
        return list((self._described | loaded).values())

    def named(self, name: str | None) -> ServedModel:
        models = self.listing()
        if name is None or len(models) == 1:
            return models[0]
        exact = [model for model in models if model.name == name]
        for model in exact or [model for model in models if model.answers_to(name)]:
            return model
        message = f"the model {brief(name)} was not found; this server has {', '.join(self._models)}"
        raise RequestError(message, param="model", code="model_not_found", status=404)

    @asynccontextmanager
    async def using(self, name: str | None, keep_alive: object) -> AsyncIterator[Backend]:
        name = self.named(name).name
        seconds = None if keep_alive is None else seconds_in(keep_alive, "keep_alive")
        if name not in self._current:
            self._current[name] = _Stay(self._models[name], self._load)
        stay = self._current[name]
        if stay.backend is None and stay.users >= self._limits.queue:
            raise OverloadedError(f"{stay.users} requests wait for {name} to load ({flag_for('queue')})")
        if seconds is not None:
            stay.keep_alive = seconds
        self._enter(stay)
        try:
            await asyncio.shield(stay.loading)
            assert stay.backend
            yield stay.backend
        finally:
            self._leave(stay)

    async def unload(self, name: str | None) -> None:
        stay = self._current.get(self.named(name).name)
        if stay and stay.users:
            stay.keep_alive = 0
        elif stay:
            await asyncio.shield(self._retire(stay))

    def gauges(self) -> Mapping[str, Mapping[str, float]]:
        gauges: dict[str, dict[str, float]] = {name: {"loaded": 0, "waiting": 0, "running": 0} for name in self._models}
        for stay in self._in_memory:
            if stay.backend:
                gauges[stay.name] |= {"loaded": 1, **stay.backend.gauges()}
        for stay in self._current.values():
            if stay.backend is None:
                gauges[stay.name]["waiting"] += stay.users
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
        return all([await stay.backend.ready() for stay in list(self._current.values()) if stay.backend])

    async def close(self) -> None:
        stays = {*self._current.values(), *self._in_memory}
        for stay in stays:
            stay.loading.cancel()
            stay.idle.set()
        await asyncio.gather(*map(self._retire, stays))

    def _enter(self, stay: _Stay) -> None:
        stay.users += 1
        stay.idle.clear()
        if stay.timer:
            stay.timer.cancel()

    def _leave(self, stay: _Stay) -> None:
        stay.users -= 1
        stay.last_used = time.time()
        if stay.users:
            return
        stay.idle.set()
        if stay.keep_alive != FOREVER and not stay.leaving:
            stay.timer = asyncio.get_running_loop().call_later(stay.keep_alive, self._retire, stay)

    async def _load(self, stay: _Stay) -> None:
        try:
            async with self._one_load:
                await self._make_room_for(stay)
                began = time.monotonic()
                stay.backend = backend = await stay.resources.enter_async_context(stay.model.opened())
                self._in_memory.append(stay)
        except asyncio.CancelledError:
            raise UnavailableError("the server shut down before the model was loaded") from None
        except Exception as error:
            self._retire(stay)  # The next request tries again.
            _log.error("Loading %s failed: %s", stay.name, error, exc_info=not isinstance(error, TrimtabError))
            raise ModelError(f"the model {stay.name} failed to load; the server's log says why") from None
        self._described[stay.name] = replace(backend.served, loaded=False, tokenizer=None, local=None)
        _log.info("Loaded %s in %.1f s", stay.name, time.monotonic() - began)

    async def _make_room_for(self, newcomer: _Stay) -> None:
        """A model that is chosen to go takes no new request, or steady traffic would keep the newcomer out for ever."""
        for stay in [stay for stay in self._in_memory if stay.name == newcomer.name]:
            await asyncio.shield(self._retire(stay))
        while len(self._in_memory) >= self._most_loaded:
            stay = min(self._in_memory, key=lambda stay: (stay.users > 0, not stay.leaving, stay.last_used))
            await asyncio.shield(self._retire(stay))

    def _retire(self, stay: _Stay) -> asyncio.Task[None]:
        if stay.leaving is None:
            del self._current[stay.name]
            stay.leaving = asyncio.create_task(self._free(stay))
        return stay.leaving

    async def _free(self, stay: _Stay) -> None:
        await stay.idle.wait()
        await asyncio.gather(stay.loading, return_exceptions=True)
        if stay.timer:
            stay.timer.cancel()
        if stay.backend:
            try:
                await stay.resources.aclose()
                stay.backend = None
                await asyncio.to_thread(_return_memory)
            finally:
                self._in_memory.remove(stay)
            _log.info("Unloaded %s", stay.name)


def _return_memory() -> None:
    """Reference cycles hold a closed model's vocabulary and caches, and glibc keeps freed pages until it is asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
