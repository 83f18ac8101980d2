import pytest

from tests.probe.proxy import proxy_for
from tests.probe.storyteller import storyteller
from tests.serving import serve


@pytest.fixture(scope="package")
def honest_url():
    with storyteller() as model, serve(model) as url:
        yield url


@pytest.fixture
def proxy(honest_url, monkeypatch):
    monkeypatch.setattr("trimtab.cli.endpoints._PAUSES", [0.001] * 7)
    with proxy_for(honest_url) as proxy:
        yield proxy


def verdicts(result):
    return {name: finding.verdict for name, finding in result.findings.items()}
