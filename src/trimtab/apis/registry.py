"""Every API, loaded, and all their routes."""

from __future__ import annotations

from trimtab.apis import API_NAMES, api_named, rerank
from trimtab.apis.api import Api
from trimtab.apis.route import any_body

DIALECTS: dict[str, Api] = {name: api_named(name) for name in API_NAMES}
_OF_THE_APIS = [route for api in DIALECTS.values() for route in api.routes]
# Where routes share a path, the one that takes any body comes last.
ROUTES = (*sorted(_OF_THE_APIS, key=lambda route: route.claims is any_body), *rerank.ROUTES)
