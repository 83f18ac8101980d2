import threading
from contextlib import ExitStack, closing

import pytest
from huggingface_hub import constants

from tests.engines import tiny
from tests.engines.hub import Hub
from trimtab.local.engines import open_engine
from trimtab.local.engines.protocol import EngineOptions


@pytest.fixture
def import_cache(tmp_path, monkeypatch):
    """Keeps tiny models out of the user's own cache."""
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))
    return tmp_path / "imports"


@pytest.fixture
def checkpoint(tmp_path, import_cache):
    return tiny.write_llama(tmp_path / "tiny")


@pytest.fixture
def without_torch(monkeypatch):
    """As far as the converter can tell."""
    monkeypatch.setattr("trimtab.local.engines.llamacpp.converter.find_spec", lambda name: None)


@pytest.fixture
def opened():
    """Opens engines, and closes them after the test."""
    with ExitStack() as stack:

        def open_(model, **options):
            options = EngineOptions(**{"threads": 1, "context": 64} | options)
            return stack.enter_context(closing(open_engine(str(model), options)))

        yield open_


@pytest.fixture
def hub(tmp_path, monkeypatch, import_cache):
    """Stands in for the Hub, with an empty cache and no token, here and in child processes."""
    with Hub() as server:
        cache = str(tmp_path / "downloads")
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": cache,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name.replace("HF_ENDPOINT", "ENDPOINT"), value)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.resume.set()
        server.shutdown()
