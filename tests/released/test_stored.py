"""What users stored with a release opens whole. The files in stored/ are as it took them, and never change."""

import json
from pathlib import Path

import numpy as np
import pytest

from trimtab import Knobs, Sampler
from trimtab.apis.settings import load_preset
from trimtab.infill import load_template, template_names

STORED = Path(__file__).with_name("stored")


def stored(name):
    return json.loads((STORED / name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("syntax", ["json", "yaml", "toml"])
def test_settings_of_version_1(syntax):
    assert load_preset(STORED / f"settings-1.{syntax}", strict=True) == Knobs(
        temperature=0.7,
        min_p=0.001,
        max_output_tokens=200,
        ignore_eos=False,
        stop=["\n\n", "Fin é"],
        logit_bias={42: -1.5},
        order=["min_p", "temperature"],
        answer_top_k=20,
    )


@pytest.mark.parametrize("syntax", ["json", "toml"])
def test_an_infill_template_of_version_1(syntax):
    read = load_template(STORED / f"infill-1.{syntax}").model_dump(mode="json")
    fields = stored("infill-1.json")
    del fields["format"]
    assert {name: read[name] for name in fields} == fields


def test_the_names_of_presets_and_templates():
    for name, knobs in stored("presets.json").items():
        assert Knobs.preset(name) == Knobs(**knobs)
    assert set(stored("infill-names.json")) <= set(template_names())


@pytest.mark.parametrize("record", stored("seeds.json"), ids=lambda record: str(record["knobs"]))
def test_a_seed_draws_the_same_tokens(record):
    logits = (np.arange(1000) * 37 % 101 / 16).astype(np.float32)
    knobs = Knobs(**record["knobs"])
    if record["stage"]:
        knobs = knobs.for_stage(record["stage"])
    sampler = Sampler(knobs, len(logits), choice=record["choice"])
    assert [sampler.sample(logits) for _ in record["tokens"]] == record["tokens"]
