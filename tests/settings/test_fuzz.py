import random
import subprocess
import sys

import pytest

from tests.settings.fuzzing import mutated, survives


@pytest.mark.parametrize("count", [1000, pytest.param(40_000, marks=pytest.mark.sweep)])
def test_damaged_files_are_read_or_refused(count):
    accepted = sum(survives(*mutated(random.Random(seed))) for seed in range(count))
    assert count / 20 < accepted < count / 2  # The damage reaches past the parsers, and is real.


@pytest.mark.sweep
def test_a_search_by_coverage_finds_no_crash_or_hang():
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.settings.fuzzing", "-seed=1", "-runs=30000"]
    search = subprocess.run(command, capture_output=True, text=True)
    assert search.returncode == 0, search.stdout[-3000:] + search.stderr[-3000:]
