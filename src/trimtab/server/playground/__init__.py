"""The playground: its files, and the routes that only it needs. It generates through OpenAI's routes."""

from trimtab.server.playground.routes import ROUTES

__all__ = ["ROUTES"]
