"""The server's own GET routes: probes, metrics, the OpenAPI document and the playground's files."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from functools import cache, partial
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST

from trimtab.apis.reply import compact
from trimtab.errors import UnavailableError
from trimtab.server.openapi import RouteTable, document
from trimtab.server.service import Service

Content = tuple[bytes, Mapping[str, str]]
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_OWN_FILES_ONLY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


class Page(NamedTuple):
    make: Callable[[], Awaitable[Content]]
    needs_key: bool = False


def pages(service: Service, routes: RouteTable) -> dict[str, Page]:
    describe = cache(lambda: _json(document(routes)))

    async def health() -> Content:
        if any(gauges.get("failed") for gauges in service.models.gauges().values()):
            raise UnavailableError("a model has failed, and takes no more requests; the log says why")
        return _json({"status": "ok"})

    async def ready() -> Content:
        if service.draining or not await service.models.ready():
            raise UnavailableError("the server is shutting down" if service.draining else "the model is not answering")
        return await health()

    async def metrics() -> Content:
        return service.metrics.render(), {"content-type": CONTENT_TYPE_LATEST}

    async def openapi() -> Content:
        return describe()

    own = {"/health": Page(health), "/ready": Page(ready), "/openapi.json": Page(openapi)}
    return own | {"/metrics": Page(metrics, needs_key=True)} | _playground()


def _json(value: object) -> Content:
    return compact(value).encode(), {"content-type": "application/json"}


def _playground() -> dict[str, Page]:
    """Only files that are listed here at the start are ever read, so no path comes from a request."""
    folder = files("trimtab.server.playground") / "static"
    assets = (asset for asset in folder.iterdir() if asset.name.rpartition(".")[2] in _TYPES)
    return {"/" if a.name == "index.html" else f"/playground/{a.name}": Page(partial(_asset, a)) for a in assets}


async def _asset(asset: Traversable) -> Content:
    """Without no-store, Firefox's Back restores the page with an outdated copy of the tab's storage."""
    kind = f"{_TYPES[asset.name.rpartition('.')[2]]}; charset=utf-8"
    headers = {"content-type": kind, "content-security-policy": _OWN_FILES_ONLY, "cache-control": "no-store"}
    return asset.read_bytes(), headers
