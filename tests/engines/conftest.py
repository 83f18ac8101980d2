from contextlib import ExitStack, closing

import pytest

from tests.engines import tiny
from trimtab.engines import open_engine
from trimtab.engines.protocol import EngineOptions


@pytest.fixture
def import_cache(tmp_path, monkeypatch):
    """Keeps tiny models out of the user's own cache."""
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))
    return tmp_path / "imports"


@pytest.fixture
def checkpoint(tmp_path, import_cache):
    return tiny.write_llama(tmp_path / "tiny")


@pytest.fixture
def opened():
    """Opens engines, and closes them after the test."""
    with ExitStack() as stack:

        def open_(model, **options):
            options = EngineOptions(**{"threads": 1, "context": 64} | options)
            return stack.enter_context(closing(open_engine(str(model), options)))

        yield open_
