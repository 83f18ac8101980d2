"""A gateway: the same checked knobs and routes, in front of another server."""

from trimtab.backends.gateway.backend import Gateway
from trimtab.backends.gateway.upstreams import UPSTREAMS

DIALECTS = tuple(UPSTREAMS)

__all__ = ["DIALECTS", "Gateway"]
