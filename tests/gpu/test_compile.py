import os
import subprocess
import sys
from pathlib import Path

import pytest

MOST_SHARED_MEMORY = 99 * 1024  # For one block, on the smallest GPUs of these generations.


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    command = [sys.executable, "-m", "tests.gpu.compile", str(architecture)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [line.split() for line in done.stdout.splitlines()]
    assert len(kernels) == 4
    for name, binary_size, shared_memory in kernels:
        assert int(binary_size) > 0, name
        assert int(shared_memory) <= MOST_SHARED_MEMORY, name
