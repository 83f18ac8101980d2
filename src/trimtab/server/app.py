"""The ASGI application: which path leads where."""

from __future__ import annotations

from collections.abc import Collection
from itertools import takewhile

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from trimtab.apis import registry
from trimtab.apis.openai.routes import CHAT_ROUTE
from trimtab.apis.route import Route
from trimtab.errors import RequestError, brief
from trimtab.knobs.names import nearest
from trimtab.server.answering import answer
from trimtab.server.exchange import Exchange
from trimtab.server.pages import pages
from trimtab.server.playground import routes as playground
from trimtab.server.service import Service

ROUTES = (*registry.ROUTES, *playground.ROUTES)


def create_app(service: Service) -> ASGIApp:
    routes: dict[tuple[str, str], list[Route]] = {}
    for route in ROUTES:
        routes.setdefault((route.method, route.path), []).append(route)
    own = pages(service, routes)
    known = [*routes, *(("GET", path) for path in own)]
    paths = {path for _, path in known}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        path, parameters = _resolve(scope["path"].rstrip("/") or "/", paths)
        candidates = routes.get((method, path))
        page = own.get(path) if method == "GET" else None
        async with Exchange(service, scope, receive, send, path if candidates or page else "(unknown)") as exchange:
            if not page:
                exchange.route = candidates[0] if candidates else _neighbour(path)
            service.access.check_source(exchange.headers)
            if candidates:
                await answer(exchange, candidates, parameters)
            elif page:
                if page.needs_key:
                    service.access.check_key(exchange.headers)
                await exchange.responder.respond(200, *await page.make())
            else:
                raise _no_route(method, path, known)

    if not service.access.origins:
        return app
    exposed = ("x-request-id", "retry-after")
    return CORSMiddleware(app, service.access.origins, ("GET", "POST", "DELETE"), ("*",), expose_headers=exposed)


def _resolve(asked: str, paths: Collection[str]) -> tuple[str, dict[str, str]]:
    """The route's path, and the value of the `{parameter}` that may end it. A client's base URL may lack `/v1`."""
    candidates = (asked, f"/v1{asked}")
    for path in candidates:
        if path in paths and "{" not in path:
            return path, {}
    for template in paths:
        stem, _, parameter = template.removesuffix("}").partition("{")
        for path in candidates:
            if parameter and path.startswith(stem):
                return template, {parameter: path.removeprefix(stem)}
    return asked, {}


def _no_route(method: str, path: str, known: Collection[tuple[str, str]]) -> RequestError:
    if methods := [other for other, place in known if place == path]:
        return RequestError(f"{path} takes {' or '.join(methods)}, not {method}", status=405)
    paths = {place for _, place in known}
    likely = path.removeprefix("/v1") if path.removeprefix("/v1") in paths else nearest(path, paths)
    hint = f"did you mean {likely}?" if likely else "/openapi.json lists the routes"
    return RequestError(f"there is no route {brief(path)}; {hint}", code="not_found", status=404)


def _neighbour(path: str) -> Route:
    """The route that shares the most leading segments with a path, and whose API the client likely speaks."""

    def shared_segments(route: Route) -> int:
        pairs = zip(path.split("/"), route.path.split("/"), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    return max((CHAT_ROUTE, *ROUTES), key=shared_segments)
