"""A gateway: the same checked knobs and routes, in front of another server."""

from trimtab.server.gateway.backend import Gateway

__all__ = ["Gateway"]
