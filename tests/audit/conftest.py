import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.scripted import WORDS, scripted_model, small_tokenizer
from trimtab.errors import ModelError

LETTERS = slice(ord("a"), ord("z") + 1)
VOCABULARY = len(small_tokenizer())


def logits(tokens, error=0.0):
    """Letters only. Each logit strays from that of the reference by a normal error of this size."""
    random = np.random.default_rng(zlib.crc32(repr(list(tokens)).encode()))
    row = np.full(VOCABULARY, -30.0)
    row[LETTERS] = 2 * random.normal(size=26) + error * random.normal(size=26)
    return row


def straying(error, **options):
    model = scripted_model(**options)
    model.engine.logits = lambda tokens: logits(tokens, error)
    return model


@pytest.fixture
def loaded(monkeypatch, tmp_path):
    """A model's name is the error in its logits. No two may be loaded at once."""
    models = []
    others = {
        "wordy": lambda: scripted_model(tokenizer=small_tokenizer((*WORDS, "more"))),
        "retemplated": lambda: straying(0, chat_template="{{ messages[0].content }}"),
    }

    def open_model(source, *arguments, preset, **settings):
        assert all(model.engine.closed for model in models)
        if source == "broken":
            raise ModelError("it is broken")
        models.append(others[source]() if source in others else straying(float(source), preset=preset, sees=True))
        return models[-1]

    monkeypatch.setattr("trimtab.local.loading.open_model", open_model)
    monkeypatch.chdir(tmp_path)
    return models


@pytest.fixture
def audit(trimtab_command, loaded):  # noqa: F811
    """Runs the command against the model without errors."""

    def run(*arguments, lines=("One", "Two", "Three", "Four", "Five", "Six")):
        data = lines if isinstance(lines, bytes) else "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        Path("in.jsonl").write_bytes(data)
        return trimtab_command("audit", *arguments, "--reference", 0, "--prompts", "in.jsonl", "--max-tokens", 8)

    return run
