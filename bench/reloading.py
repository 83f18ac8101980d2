"""Ten loads without `close()`, as when a notebook's cell is run again: is memory flat?"""

import time

from prometheus_client import REGISTRY

import trimtab
from bench.report import table, target
from tests.conftest import SMOL
from trimtab import Knobs

LOADS = 10
KNOBS = Knobs(max_tokens=4, regex="[a-z ]+", dry_multiplier=0.8, banned_phrases=["the"])  # Each builds its own tables.


def resident_mib():
    return (REGISTRY.get_sample_value("process_resident_memory_bytes") or float("nan")) / 2**20


def main():
    memory = []
    for _ in range(LOADS):
        model = trimtab.load(SMOL)
        model.complete("Once upon a time", KNOBS)
        time.sleep(0.2)  # The last model's thread frees it.
        memory.append(resident_mib())
    table("Loading again, without close()", ["loads", "resident MiB"], list(enumerate(memory, 1)))
    # From the second, which is the first to hold two models at once.
    target("the most memory, against that after the second load", max(memory) / memory[1], at_most=1.1)
