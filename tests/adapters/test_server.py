"""Choosing an adapter on a server."""

import json

import openai
import pytest

from tests.adapters.test_engine import tuned  # noqa: F401 - a fixture.
from tests.apis.conftest import wired
from tests.apis.wire import ASK, GENERATING, Wire, values_of
from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.serving import serve, wait_until
from trimtab import Knobs, RequestError
from trimtab.core.adapters import adapters_of_arguments
from trimtab.server.limits import Limits
from trimtab.server.models_file import read_models_file
from trimtab.server.opening import local_models
from trimtab.server.recording import Recorder
from trimtab.server.specs import ModelSpec


@pytest.fixture(scope="module")
def wire():
    with wired(reply=None, infill=True, adapters=["sql", "Poet"], preset=Knobs(max_tokens=4, seed=1)) as wire:
        yield wire


def used(wire, path, body):
    """The adapters with which the engine evaluates a request."""
    runs, evaluate = [], wire.engine.evaluate
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(wire.engine, "evaluate", lambda given: runs.extend(given) or evaluate(given))
        reply = wire.reply(path, body)
    assert not values_of("warnings", reply)
    return {run.adapter for run in runs}


@pytest.mark.parametrize("route", GENERATING)
def test_a_model_name_chooses_an_adapter_on_every_route(wire, route):
    path, body, _ = GENERATING[route]
    assert used(wire, path, body | {"model": "poet:latest"}) == {("Poet", 1)}
    assert used(wire, path, body) == {None}


def test_each_engines_own_field_chooses_one(wire):
    listed = wire.get("/lora-adapters").json()
    assert [(each["id"], each["path"]) for each in listed] == [(0, "sql"), (1, "Poet")]
    listed[1]["scale"] = 0.5
    assert used(wire, "/completion", {"prompt": "a", "lora": listed}) == {("Poet", 0.5)}
    assert used(wire, "/v1/completions", {"prompt": "a", "lora": []}) == {None}
    assert used(wire, "/generate", {"text": "a", "lora_path": "sql"}) == {("sql", 1)}
    assert used(wire, "/generate", {"inputs": "a", "parameters": {"adapter_id": "sql"}}) == {("sql", 1)}


def test_an_adapter_is_listed_as_a_model_and_has_its_own_fingerprint(wire):
    with openai.OpenAI(base_url=f"{wire.url}/v1", api_key="none") as client:
        models = {model.id: getattr(model, "parent", None) for model in client.models.list()}
        assert models == {"scripted": None, "sql": "scripted", "Poet": "scripted"}
        replies = [client.chat.completions.create(model=name, messages=ASK) for name in models]
        with pytest.raises(openai.NotFoundError, match="this server has scripted, sql, Poet"):
            client.chat.completions.create(model="sqk", messages=ASK)
    assert [reply.model for reply in replies] == list(models)
    assert (
        len({reply.system_fingerprint for reply in replies})
        == len({reply.choices[0].message.content for reply in replies})
        == 3
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"lora": [{"id": 2, "scale": 1}]}, "lora[0].id=2"),
        ({"lora": [{"id": 0, "scale": "all"}]}, "lora[0].scale='all'"),
        ({"lora": [{"id": 0, "scale": 1}], "model": "Poet"}, "several adapters"),
        ({"lora_path": "/a/path"}, "is not one of the model's adapters"),
    ],
)
def test_a_wrong_choice_is_refused(wire, fields, cause):
    assert cause in wire.refusal("/completion", {"prompt": "a", **fields})


def test_a_models_file_names_adapters_and_their_requests_replay(tuned, tmp_path, import_cache, trimtab_command):  # noqa: F811
    entry = {"model": "./base", "threads": 1, "knobs": {"max_tokens": 6}}
    models = {"first": entry, "second": entry | {"lora": {"a": "./a"}}}
    (tuned / "models.json").write_text(json.dumps({"models": models}))
    specs = read_models_file(tuned / "models.json", strict=False)
    recorder = Recorder(file := tmp_path / "traffic.jsonl", {spec.name: spec.to_data() for spec in specs})
    with local_models(specs, 2, None, Limits()) as pool, serve(pool, recorder=recorder) as url, Wire(url) as wire:
        assert values_of("id", wire.get("/v1/models").json()) == ["first", "second", "a"]
        for fields in ({"model": "a"}, {"model": "second"}, {"model": "second", "lora": [{"id": 0, "scale": 0.5}]}):
            wire.reply("/v1/completions", prompt="the rain", **fields)
        wait_until(lambda: file.read_text().count('{"request"') == 3)
    recorder.close()
    assert trimtab_command("replay", file).out.endswith("3 of 3 requests are identical.\n")


def test_names_must_differ_and_a_flag_is_for_one_model():
    assert adapters_of_arguments(["sql=a/b", "./x=y/poet.gguf"]) == {"sql": "a/b", "poet": "./x=y/poet.gguf"}
    with pytest.raises(RequestError, match="both named 'm'"):
        local_models([ModelSpec("m", "owner/m", {"lora": {"m": "a"}})], 1, None, Limits())
    with pytest.raises(RequestError, match="--lora fits only one of the models"):
        ModelSpec("m", "owner/m").over({"lora": {"a": "a"}}, Knobs(), strict=False, several=True)
