"""A models file and a recording of embeddings, as the first release took and wrote them."""

import json

import pytest

from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.embedding.conftest import minilm  # noqa: F401 - a fixture.
from tests.released.test_stored import STORED
from trimtab import Knobs
from trimtab.apis.settings import load_preset
from trimtab.core.durations import FOREVER
from trimtab.server.models_file import read_models_file
from trimtab.server.specs import ModelSpec


def test_a_models_file_of_version_1():
    knobs = Knobs(temperature=0.2).over(load_preset(STORED / "settings-1.yaml"))
    options = {"infill_template": str(STORED / "infill-1.toml"), "slots": 2, "repeatable": False, "draft": "off"}
    assert read_models_file(STORED / "models-1.yaml", strict=True) == [
        ModelSpec("chat", "HuggingFaceTB/SmolLM2-135M-Instruct", {"context": 512}, knobs, 5400),
        ModelSpec("embed", "sentence-transformers/all-MiniLM-L6-v2"),
        ModelSpec("Code", "owner/coder-GGUF:Q4_K_M", options, keep_alive=FOREVER),
    ]


def test_recorded_embeddings_replay_with_the_texts_that_were_cut(trimtab_command, minilm):  # noqa: F811
    recording = STORED / "embeddings-1.jsonl"
    verdicts = trimtab_command("replay", recording).out
    assert [words for words in ("fails", "weights", "recipe") if words in verdicts] == []
    then = json.loads(recording.read_text().splitlines()[1])["model"]["setup"]
    if any(then[part] != minilm.setup[part] for part in ("engine", "processor")):
        pytest.skip("the last bits of a vector are those of the build and the processor that it was recorded on")
    assert "4 of 4 requests are identical" in verdicts
