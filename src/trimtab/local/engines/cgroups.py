"""The control groups that limit this process, as in a container."""

from __future__ import annotations

from pathlib import Path

PROC = Path("/proc")
_MOUNT = Path("/sys/fs/cgroup")


def folders(controller: str) -> list[Path]:
    """Its own group and each above it, in either version. In a container, only some of them exist."""
    try:
        lines = (PROC / "self" / "cgroup").read_text().splitlines()
    except OSError:
        return []
    found: list[Path] = []
    for _, controllers, place in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            own = Path(place.lstrip("/"))
            found += [_MOUNT / controllers / each for each in (own, *own.parents)]
    return found
