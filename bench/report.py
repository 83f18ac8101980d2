"""How benchmarks print: Markdown tables, and whether each target was met."""

import os
import platform
import random
import re
from contextlib import contextmanager
from pathlib import Path
from statistics import median, stdev

missed = []  # The targets that this process has missed, for which it exits with 1.


def hardware():
    try:
        info = Path("/proc/cpuinfo").read_text()
    except OSError:
        info = ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in info.split()), platform.machine())
    processor = name[1] if name else platform.processor()
    return f"{processor}, {os.cpu_count()} cores, {vectors}, Python {platform.python_version()}"


def _ticks():
    """Processor time so far: in all, and what a virtual machine's host took for others."""
    try:
        ticks = list(map(int, Path("/proc/stat").read_text().split()[1:9]))
    except OSError:
        return 0, 0
    return sum(ticks), ticks[-1]


@contextmanager
def watching_the_host():
    total_before, stolen_before = _ticks()
    yield
    total, stolen = _ticks()
    share = (stolen - stolen_before) / max(total - total_before, 1)
    if share >= 0.02:
        print(f"\nThe machine's host took {share:.0%} of its time meanwhile, so these times are too long.", flush=True)


def _cell(value):
    if not isinstance(value, float):
        return "–" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def with_error(values):
    """The median, and its standard error by the bootstrap."""
    if len(values) < 2:
        return values[0] if values else None
    chance = random.Random(0)
    error = stdev(median(chance.choices(values, k=len(values))) for _ in range(1000))
    return f"{median(values):.2f} ± {error:.2f}"


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(_cell, row))} |")
    print(flush=True)


def target(name, value, *, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    goal = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"- {'met' if met else 'MISSED'}: {name}: {_cell(value)} ({goal})", flush=True)
    if not met:
        missed.append(name)
