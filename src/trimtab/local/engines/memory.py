"""How much memory this process may still take."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trimtab.errors import bad_field
from trimtab.local.engines import cgroups

# In each version of cgroups: the limit, and the parts of what is in use that cannot be dropped.
_LIMITS = {"memory.max": ("anon", "shmem"), "memory.limit_in_bytes": ("total_rss", "total_shmem")}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", re.IGNORECASE)


def bytes_in(size: object) -> int:
    """A number of bytes, or a text such as "12G". The units are powers of 1,024."""
    parsed = _SIZE.fullmatch(str(size)) if type(size) in (int, str) else None
    if parsed is None:
        raise bad_field("memory", size, 'must be a size, such as "512M" or "12G"')
    power = " KMGT".index((parsed[2] or " ").upper())
    return int(float(parsed[1]) * 1024**power)


def total_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_memory() -> int | None:
    """The least of what the machine and each of this process's cgroups have free. None on other systems than Linux."""
    try:
        on_the_machine = 1024 * _numbers_in(cgroups.PROC / "meminfo")["MemAvailable"]
    except (OSError, KeyError):
        return None
    return min([on_the_machine, *_free_in_cgroups()])


def held_memory() -> int:
    """What this process holds that `free_memory` does not count as free. Mapped files it does count. 0 if unknown."""
    try:
        return 1024 * _numbers_in(cgroups.PROC / "self" / "status")["RssAnon"]
    except (OSError, KeyError):
        return 0


def _free_in_cgroups() -> Iterator[int]:
    for folder in cgroups.folders("memory"):
        for limit, uses in _LIMITS.items():
            with suppress(OSError, ValueError):  # The other version's, or "max".
                used = _numbers_in(folder / "memory.stat")
                yield int((folder / limit).read_text()) - sum(used.get(name, 0) for name in uses)


def _numbers_in(path: Path) -> dict[str, int]:
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)", path.read_text(errors="replace"), re.MULTILINE)
    return {name: int(number) for name, number in lines}
