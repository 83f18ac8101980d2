"""How many threads a forward pass should have. They wait by spinning, so one too many slows all of them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trimtab.local.engines import cgroups

_SAMPLE_SECONDS = 0.25  # Linux counts in hundredths.
_IDLE_COLUMNS = (3, 4, 7)  # Of /proc/stat: idle, waiting for a disk, and stolen by the host.


def usable_cores() -> int:
    """The physical cores that this process may use, within any quota. Siblings only slow a matmul."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(topology.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
    except (AttributeError, OSError):
        cores = (os.cpu_count() or 2) // 2
    return max(min([cores, *_quotas()]), 1)


def _quotas() -> Iterator[int]:
    for folder in cgroups.folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # The other version's, or "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota // period


class FreeCores:
    """Those of the usable cores that other processes have lately left free."""

    def __init__(self) -> None:
        self._most = self._count = usable_cores()
        self._sampled = time.monotonic()
        _, self._others = _others_seconds()

    def count(self) -> int:
        elapsed = time.monotonic() - self._sampled
        if elapsed >= _SAMPLE_SECONDS:
            processors, others = _others_seconds()
            if processors:
                busy = round((others - self._others) / elapsed)
                self._count = max(min(self._most, processors - busy), 1)
            self._sampled += elapsed
            self._others = others
        return self._count


def _others_seconds() -> tuple[int, float]:
    """This process's processors, and how long other processes have run on them. Zeros where Linux does not say."""
    try:
        ours = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
        rows = [line.split() for line in (cgroups.PROC / "stat").read_text().splitlines() if line.startswith("cpu")]
    except (AttributeError, OSError):
        return 0, 0
    ticks = [list(map(int, row[1:9])) for row in rows if row[0] in ours]
    busy = sum(sum(row) - sum(row[column] for column in _IDLE_COLUMNS) for row in ticks)
    return len(ticks), busy / os.sysconf("SC_CLK_TCK") - time.process_time()
