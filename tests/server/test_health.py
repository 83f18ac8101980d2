from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.conftest import message
from tests.server.test_several_models import fleet  # noqa: F401 - a fixture.
from tests.serving import wait_until
from trimtab.local.admission import FairQueue
from trimtab.local.scheduler import Scheduler

DIED = "generation thread has died"


def die(*arguments):
    raise MemoryError


def probes(client):
    return [client.get(path).status_code for path in ("/health", "/ready")]


@pytest.mark.parametrize("method", [(FairQueue, "add"), (Scheduler, "step")])
def test_a_dead_generation_thread_fails_the_probes_and_every_request(rig, monkeypatch, caplog, method):
    server = rig()
    assert (probes(server.client), server.metric("failed")) == ([200, 200], 0)
    monkeypatch.setattr(*method, die)
    for reply in (server.complete(), server.complete()):  # The one that it died with, and a later one.
        assert (reply.status_code, DIED in message(reply)) == (503, True)
    assert (probes(server.client), server.metric("failed"), "MemoryError" in caplog.text) == ([503, 503], 1, True)


def test_requests_that_are_running_or_queued_end_with_the_thread(rig, monkeypatch):
    server = rig(None, slots=1)
    server.engine.delay = 0.01
    with ThreadPoolExecutor(2) as pool:
        stream = pool.submit(server.complete, max_tokens=900, stream=True)
        wait_until(lambda: server.engine.evaluated("decode"))
        queued = pool.submit(server.complete)
        wait_until(lambda: server.model.worker.waiting)
        monkeypatch.setattr(Scheduler, "step", die)
        assert (DIED in stream.result().text, DIED in message(queued.result())) == (True, True)
    wait_until(lambda: server.metric("requests_total", route="/v1/completions", status="503") == 2)
    assert server.metric("running") == server.metric("waiting") == 0


def test_one_dead_thread_among_several_models_fails_the_probes_until_it_is_unloaded(fleet, monkeypatch):  # noqa: F811
    server = fleet()
    assert [server.ask(name) for name in "ab"] == ["I am a", "I am b"]
    with monkeypatch.context() as patch:
        patch.setattr(FairQueue, "add", die)
        assert server.post("b").status_code == 503
    assert (probes(server.http), server.ask("a")) == ([503, 503], "I am a")
    server.ollama.generate("b", keep_alive=0)
    assert (probes(server.http), server.ask("b")) == ([200, 200], "I am b")
