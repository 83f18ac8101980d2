"""The ASGI application: which path leads where."""

from __future__ import annotations

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from trimtab import playground
from trimtab.apis import registry
from trimtab.apis.route import Route
from trimtab.errors import RequestError, brief
from trimtab.knobs.names import nearest
from trimtab.server.exchange import Exchange
from trimtab.server.pages import Content, pages
from trimtab.server.service import Service

ROUTES = (*registry.ROUTES, *playground.ROUTES)


def create_app(service: Service) -> ASGIApp:
    routes: dict[tuple[str, str], list[Route]] = {}
    for route in ROUTES:
        routes.setdefault((route.method, route.path), []).append(route)
    own = pages(service, routes)
    known = [*routes, *(("GET", path) for path in own)]

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        path = scope["path"].rstrip("/") or "/"

        async def refuse() -> Content:
            if methods := [other for other, place in known if place == path]:
                raise RequestError(f"{path} takes {' or '.join(methods)}, not {method}", status=405)
            places = {place for _, place in known}
            likely = next(iter({f"/v1{path}", path.removeprefix("/v1")} & places), None) or nearest(path, places)
            hint = f"; did you mean {likely}?" if likely else "; /openapi.json lists the routes"
            raise RequestError(f"there is no route {brief(path)}{hint}", code="not_found", status=404)

        if (method, path) in routes:
            await Exchange(service, scope, receive, send, path).run_routes(routes[method, path])
        elif method == "GET" and path in own:
            await Exchange(service, scope, receive, send, path).run_page(own[path].make, needs_key=own[path].needs_key)
        else:
            await Exchange(service, scope, receive, send, "(unknown)").run_page(refuse, needs_key=False)

    if not service.access.origins:
        return app
    exposed = ("x-request-id", "retry-after")
    return CORSMiddleware(app, service.access.origins, ("GET", "POST"), ("*",), expose_headers=exposed)
