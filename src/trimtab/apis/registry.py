"""Every API, loaded, and all their routes."""

from __future__ import annotations

from importlib import import_module

from trimtab.apis import API_NAMES
from trimtab.apis.api import Api
from trimtab.apis.route import any_body
from trimtab.errors import bad_field

DIALECTS: dict[str, Api] = {name: import_module(f"trimtab.apis.{name}").API for name in API_NAMES}
# Where routes share a path, the one that takes any body comes last.
ROUTES = tuple(
    sorted((route for api in DIALECTS.values() for route in api.routes), key=lambda route: route.claims is any_body)
)


def api_named(name: str, argument: str = "dialect") -> Api:
    if not isinstance(name, str) or name not in DIALECTS:
        raise bad_field(argument, name, f"must be one of {', '.join(DIALECTS)}")
    return DIALECTS[name]
