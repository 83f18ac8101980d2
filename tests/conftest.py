import gc
import os
import signal

import pytest
from hypothesis import settings

import trimtab

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ.setdefault("TRITON_INTERPRET", "1")  # Read when Triton is first imported, which PyTorch may do.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """Tests press Ctrl-C, which a job in the background ignores."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The imports stay for good. Unfrozen, each collection would go through them, as at every unloading of a model."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(scope="session")
def smol():
    """The real model on llama.cpp. One thread, since more of them crawl on a busy machine."""
    with trimtab.load(SMOL, context=1024, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def smol_url(smol):
    from tests.serving import serve  # Here, so that tests of the lower layers load no server.

    with serve(smol) as url:
        yield url
