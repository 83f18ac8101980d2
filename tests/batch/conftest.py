import json

import pytest

from tests.batch.stand_in import stand_in
from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.embedding.conftest import minilm  # noqa: F401 - a fixture.
from tests.scripted import scripted_model


@pytest.fixture
def scripted(monkeypatch):
    """The options of the model that the command loads, and each engine that was loaded."""
    made = {"options": {"reply": None}, "engines": []}

    def open_model(*arguments, **settings):
        model = scripted_model(**made["options"])
        model.engine.fault = made.get("fault")
        made["engines"].append(model.engine)
        return model

    monkeypatch.setattr("trimtab.local.loading.open_model", open_model)
    return made


@pytest.fixture
def batch(trimtab_command, scripted, tmp_path, monkeypatch):  # noqa: F811
    """Runs the command on some lines, or on bytes."""
    monkeypatch.chdir(tmp_path)

    def run(lines, *flags, name="in.jsonl", output="out.jsonl"):
        data = lines if isinstance(lines, bytes) else "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        (tmp_path / name).write_bytes(data)
        return trimtab_command("batch", name, "--output", output, "--max-tokens", 12, *flags)

    return run


def entries(path="out.jsonl"):
    with open(path, "rb") as file:  # noqa: PTH123
        return list(map(json.loads, file))


def results(path="out.jsonl"):
    """All of each line that a seed decides."""
    return [
        (entry["id"], entry["custom_id"], entry["error"] or entry["response"]["body"]["choices"])
        for entry in entries(path)
    ]


@pytest.fixture
def server(monkeypatch):
    """A stand-in, with which no pause is long."""
    monkeypatch.setattr("trimtab.cli.endpoints._PAUSES", [0.002] * 7)
    with stand_in() as running:
        yield running


def errors(path="out.jsonl"):
    return [entry["error"] and entry["error"]["message"] for entry in entries(path)]
