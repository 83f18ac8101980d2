"""These tests run under Triton's interpreter, or on the GPU with `make test-gpu`."""

import os

import numpy as np
import pytest

pytest.importorskip("triton")
INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
needs_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU: make test-gpu")


@pytest.fixture(autouse=True)
def quiet_interpreter():
    """It computes with NumPy, which warns of the infinities that a GPU makes in silence."""
    with np.errstate(all="ignore"):
        yield
