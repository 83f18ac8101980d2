"""`trimtab batch`: a file of requests in, a file of replies out, and a report on a sweep."""

from trimtab.cli.batch.command import batch

__all__ = ["batch"]
