"""How much memory this process may still take."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trimtab.errors import bad_field

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
# By a hierarchy's controller, which is empty in version 2: its limit, and the part of its use that cannot be dropped.
_MEMORY_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", re.IGNORECASE)


def bytes_in(size: object) -> int:
    """A number of bytes, or a text such as "12G". The units are powers of 1,024."""
    parsed = _SIZE.fullmatch(str(size)) if type(size) in (int, str) else None
    if parsed is None:
        raise bad_field("memory", size, 'must be a size, such as "512M" or "12G"')
    power = " KMGT".index((parsed[2] or " ").upper())
    return int(float(parsed[1]) * 1024**power)


def free_memory() -> int | None:
    """The least of what the machine and each of this process's cgroups have free. None on other systems than Linux."""
    try:
        on_the_machine = 1024 * _numbers_in(_PROC / "meminfo")["MemAvailable"]
    except (OSError, KeyError):
        return None
    return min([on_the_machine, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    with suppress(OSError):
        for line in (_PROC / "self" / "cgroup").read_text().splitlines():
            _, controller, place = line.split(":", 2)
            if controller not in _MEMORY_FILES:
                continue
            limit, uses = _MEMORY_FILES[controller]
            own = Path(place.lstrip("/"))
            for folder in (_CGROUPS / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # It is outside this container, or its limit is "max".
                    used = _numbers_in(folder / "memory.stat")
                    yield int((folder / limit).read_text()) - sum(used.get(name, 0) for name in uses)


def _numbers_in(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)}
