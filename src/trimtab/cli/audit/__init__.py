"""`trimtab audit`: how far models or endpoints are from a reference model, on the user's own prompts."""

from trimtab.cli.audit.command import audit

__all__ = ["audit"]
