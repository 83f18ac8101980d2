import httpx

from tests.scripted import ScriptedEngine
from tests.serving import serve
from trimtab.local.engines.turns import EngineThread
from trimtab.server.limits import Limits
from trimtab.server.opening import local_backend
from trimtab.server.specs import ModelSpec


def test_a_servers_model_gets_its_name_limit_thread_and_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.local.loading.open_engine", lambda *arguments, **options: ScriptedEngine())
    spec = ModelSpec("alias", str(tmp_path))
    with EngineThread() as thread, local_backend(spec, thread, limits=Limits(grammar_seconds=7)) as backend:
        assert (backend._model.planner.grammar_seconds, backend._model.worker.engine_thread) == (7, thread)
        with serve(backend) as url, httpx.Client(base_url=url, trust_env=False) as client:
            request = {"prompt": "abc", "seed": 1, "max_tokens": 1, "trace": 3}
            reply = client.post("/v1/completions", json=request).json()
            [trace] = reply["choices"][0]["trace"]
            redrawn = client.post("/playground/redraw", json={"request": request, "moment": trace["moment"]}).json()
    assert (reply["model"], redrawn["steps"]) == ("alias", trace["steps"])
