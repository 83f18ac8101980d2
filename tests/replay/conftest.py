import json
from contextlib import ExitStack, closing, contextmanager

import httpx
import pytest

from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.scripted import scripted_model
from tests.server.conftest import Rig
from tests.serving import serve, wait_until
from trimtab import Knobs
from trimtab.server.recording import Recorder


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traffic.jsonl"


@pytest.fixture
def replay(trimtab_command, file):  # noqa: F811
    return lambda *arguments: trimtab_command("replay", file, *arguments)


@pytest.fixture
def server(file):
    """A client of a scripted model's server, or of `backend`'s. It records if asked to."""

    @contextmanager
    def running(*, record=False, knobs=None, reply=None, backend=None, service=None, **options):
        with ExitStack() as stack:
            recorder = stack.enter_context(closing(Recorder(file, {}))) if record else None
            model = stack.enter_context(scripted_model(reply, preset=Knobs(max_tokens=40, **knobs or {}), **options))
            url = stack.enter_context(serve(backend or model, recorder=recorder, **service or {}))
            client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
            client.engine, client.rig = model.engine, Rig(model, client)
            yield client

    return running


def lines_of(file, kind):
    return [line[kind] for line in map(json.loads, file.read_text().splitlines()) if kind in line]


def ask(client, prompt, *, lands_in=None, **fields):
    """The prompt is the request's id too. Waits until it is in the file `lands_in`."""
    reply = client.post("/v1/completions", json={"prompt": prompt, **fields}, headers={"x-request-id": prompt})
    if lands_in:
        wait_until(lambda: lands_in.exists() and f'"id":"{prompt}"' in lands_in.read_text())
    return reply
