"""Fitting the context and the pool to the memory, and the threads to the cores."""

import gc
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engines import tiny
from tests.engines.calls import prefill
from trimtab import RequestError
from trimtab.errors import NoRoomError
from trimtab.local.engines import cgroups, cores, memory
from trimtab.local.engines.account import ACCOUNT, OWN_BYTES, Account, context_within
from trimtab.local.engines.llamacpp.context import cache_costs
from trimtab.local.engines.llamacpp.sizing import Costs, PoolSize, pool_size, unmeasured_pool
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions

GIB = 2**30
LLAMA_8B = Costs(fixed=5 * GIB, cell=2**17, sequence=0)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files into a stand-in for /proc, or for the cgroups' mount."""

    def write(root, files):
        for name, text in files.items():
            (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / root / name).write_text(str(text))

    monkeypatch.setattr(cgroups, "PROC", tmp_path / "proc")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path / "cgroup")
    return write


@pytest.mark.parametrize(
    ("options", "costs", "room", "expected"),
    [
        ({}, LLAMA_8B, 200 * GIB, PoolSize(131_072, 32, 4 * 131_072)),
        ({}, LLAMA_8B, 29 * GIB, PoolSize(131_072, 32, 131_072)),
        ({}, LLAMA_8B, 13 * GIB, PoolSize(51_200, 32, 51_200)),
        ({}, LLAMA_8B, 4 * GIB, PoolSize(2048, 4, 2048)),
        ({"context": 4096}, LLAMA_8B, 13 * GIB, PoolSize(4096, 32, 16_384)),
        ({"context": 32_768, "slots": 64}, LLAMA_8B, 10 * GIB, PoolSize(32_768, 64, 32_768)),
        ({"context": 4096}, Costs(0, 2**14, 3 * GIB // 4), 16 * GIB, PoolSize(4096, 6, 16_384)),
    ],
)
def test_the_context_is_the_models_own_as_far_as_memory_allows(options, costs, room, expected):
    assert pool_size(EngineOptions(**options), 131_072, costs, room, room) == expected


def test_what_a_pool_has_to_spare_never_keeps_it_from_fitting():
    draw = random.Random(1)
    for _ in range(2000):
        costs = Costs(draw.randrange(GIB), draw.randrange(1, 2**18), draw.choice([0, draw.randrange(GIB)]))
        options = EngineOptions(slots=draw.randint(1, 8), context=draw.randint(8, 131_072))
        least = PoolSize(options.context, options.slots, options.context + -options.context % 256).bytes_at(costs)
        room = least + draw.randrange(2 ** draw.randint(0, 36))
        assert least <= pool_size(options, 131_072, costs, room, room).bytes_at(costs) <= room


@pytest.mark.parametrize(
    ("options", "trained", "expected"),
    [
        ({}, 131_072, PoolSize(32_768, 4, 32_768)),
        ({}, 4096, PoolSize(4096, 4, 16_384)),
        ({"context": 50_000}, 131_072, PoolSize(50_000, 4, 4 * 50_176)),
    ],
)
def test_where_memory_is_not_known_one_request_may_fill_a_pool_of_fixed_size(options, trained, expected):
    assert unmeasured_pool(EngineOptions(**options), trained) == expected


@pytest.mark.parametrize(
    ("architecture", "cell", "has_state"), [("llama", 2048, False), ("gemma2", 256, True), ("mamba", 0, True)]
)
def test_the_costs_are_llamacpps_own(tmp_path, architecture, cell, has_state):
    costs = cache_costs(Weights([tiny.write_gguf(tmp_path, architecture)]))
    assert (costs.cell, costs.state > 0) == (cell, has_state)


def test_a_pool_takes_memory_only_as_it_fills(tmp_path, import_cache, opened):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    folder = tiny.write_llama(tmp_path, max_position_embeddings=65_536, num_key_value_heads=4, **tiny.WIDE)
    opened(folder)
    before = resident()
    engine = opened(folder, context=None, memory="64G")
    prefill(engine, 0, 0, tiny.tokens(100))
    assert (engine.context, engine.cells) == (65_536, 4 * 65_536)
    assert resident() - before < 2048 * engine.cells / 8


def test_a_model_claims_its_whole_pool_until_it_is_closed(checkpoint, opened):
    gc.collect()
    before = ACCOUNT.claimed
    engine = opened(checkpoint, context=1024)
    assert ACCOUNT.claimed - before > engine.info.size + 256 * engine.cells
    engine.close()
    assert ACCOUNT.claimed == before


def test_where_memory_is_not_known_nothing_is_refused(checkpoint, opened, monkeypatch):
    monkeypatch.setattr("trimtab.local.engines.account.free_memory", lambda: None)
    engine = opened(checkpoint, context=None, slots=2)
    assert engine.cells == 2 * engine.context
    assert context_within(0 * ACCOUNT.room(None), EngineOptions(), 131_072) == 8192


def test_weights_past_the_given_memory_are_refused(checkpoint, opened):
    with pytest.raises(NoRoomError, match=r"there is 0 MiB for models.*--memory"):
        opened(checkpoint, memory="1K")


def test_memory_is_counted_once_whether_or_not_a_model_has_touched_it(machine):
    def now(free, held):
        machine("proc", {"meminfo": f"MemAvailable: {free * 2**20} kB", "self/status": f"RssAnon:\t{held * 2**20} kB"})
        return (account.room(None) + OWN_BYTES) / GIB

    account = Account()
    assert now(free=10, held=1) == 10
    claim = account.claim(6 * GIB)
    assert now(free=10, held=1) == now(free=5, held=6) == 4
    assert now(free=3, held=6) == 2  # Another program has taken some.
    assert now(free=2, held=9) == 2  # The program that has loaded the model has.
    for size, fits_alone in ((3 * GIB, True), (9 * GIB, False)):
        with pytest.raises(NoRoomError) as caught:
            account.claim(size)
        assert caught.value.fits_alone == fits_alone
    del claim
    assert now(free=7, held=4) == 7


@pytest.mark.parametrize(("size", "expected"), [("12G", 12 * GIB), ("1.5 GiB", 3 * GIB // 2), ("2mb", 2**21), (9, 9)])
def test_a_size(size, expected):
    assert memory.bytes_in(size) == expected


@pytest.mark.parametrize("size", ["lots", "-1G", "1,5G", True, 1.5, ""])
def test_what_is_no_size(size):
    with pytest.raises(RequestError, match="must be a size"):
        EngineOptions(memory=size)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8 * GIB),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": GIB, "a/memory.stat": "anon 24\nfile 999\n"}, GIB - 24),
        ("0::/outside", {"memory.max": GIB, "memory.stat": "anon 5\nshmem 2\n"}, GIB - 7),
        ("4:memory:/a\n1:cpu:/", {"memory/a/memory.limit_in_bytes": 99, "memory/a/memory.stat": "total_rss 9\n"}, 90),
    ],
)
def test_a_cgroups_limit_counts(machine, membership, files, expected):
    machine("proc", {"meminfo": f"MemTotal: 99999999 kB\nMemAvailable:  {8 * 2**20} kB\n", "self/cgroup": membership})
    machine("cgroup", files)
    assert memory.free_memory() == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a", {"cpu.max": "max 100000\n", "a/cpu.max": "150000 100000\n"}),
        ("1:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": 100_000}),
    ],
)
def test_so_does_its_quota(machine, membership, files):
    machine("proc", {"self/cgroup": membership})
    machine("cgroup", files)
    assert cores.usable_cores() == 1


def test_threads_follow_the_cores_that_others_leave(machine, monkeypatch):
    def after(seconds, ours, in_all):
        """The processor time so far, on four of five processors."""
        rows = [f"cpu{cpu} {25 * in_all} 0 0 777 5 0 0 9 0 0" for cpu in range(5)]
        machine("proc", {"stat": "\n".join(["cpu 1 2 3 4 5 6 7 8 9 10", *rows, "intr 5"])})
        monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: seconds, process_time=lambda: ours))

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4))
    monkeypatch.setattr(cores, "usable_cores", lambda: 4)
    after(0, 0, 0)
    free = cores.FreeCores()
    for sample, expected in [((1, 4, 4), 4), ((2, 7, 8), 3), ((2.1, 7, 9), 3), ((3, 7, 12), 1), ((4, 8, 13), 4)]:
        after(*sample)
        assert free.count() == expected
