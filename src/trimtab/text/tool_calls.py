"""A tool call as it streams."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class CallDelta:
    """More of one call. The first piece has its id and name, and the pieces of `arguments` join into JSON."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None
