from contextlib import ExitStack

import pytest

from tests.gateway.stand_in import TEXT_DIALECTS, Driver, StandIn
from trimtab.server.gateway import transport
from trimtab.server.gateway.address import KEY_VARIABLE


@pytest.fixture(autouse=True)
def _no_key_or_backoff(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr(transport, "_BACKOFF", 0)


@pytest.fixture(params=TEXT_DIALECTS)
def dialect(request):
    """Every kind of upstream that continues raw text, unless a test names some."""
    return request.param


@pytest.fixture
def upstream(dialect):
    with StandIn(dialect) as stand_in:
        yield stand_in


@pytest.fixture
def connect(upstream):
    """Starts a gateway to the stand-in, once a test has set that up."""
    with ExitStack() as stack:
        yield lambda url=upstream.url, **options: stack.enter_context(Driver(url, upstream.dialect, **options))


@pytest.fixture
def gateway(connect):
    return connect()
