"""Other programs' settings mean here what they meant there."""

import json

import pytest

from tests.settings import SAMPLES
from trimtab import Knobs, RequestError
from trimtab.apis.settings import load_preset, parse_settings, read_settings, settings_of

TAVERN = json.loads((SAMPLES / "sillytavern.json").read_text(encoding="utf-8"))


def active(knobs):
    return {name: value for name, value in knobs.to_dict().items() if name != "order" and not knobs.is_off(name)}


def tavern(**changes):
    return settings_of(TAVERN | changes)


def test_a_modelfile_has_ollamas_defaults_and_order():
    settings = read_settings(SAMPLES / "Modelfile")
    knobs = settings.effective
    assert (knobs.temperature, knobs.min_p, knobs.penalty_window, knobs.max_output_tokens) == (0.3, 0.001, 128, None)
    assert knobs.stop == ("<|end|>", "User: ", "\né")
    assert (knobs.top_k, knobs.top_p, knobs.steps) == (40, 0.9, ("top_k", "top_p", "min_p", "temperature"))


def test_a_generation_config_gives_only_what_it_sets():
    assert load_preset(SAMPLES / "generation_config.json", strict=True) == Knobs(
        temperature=0.6, max_output_tokens=90, banned_tokens=[11], coder_top_k=8
    )
    assert settings_of({"do_sample": False}).effective.temperature == 0
    staged = settings_of({"do_sample": True, "a_dosample": True, "b_do_sample": False, "b_temperature": 0.9})
    assert staged.effective == Knobs(b_temperature=0)
    assert staged.warnings == ("b_temperature does nothing, since b_do_sample is false",)


def test_textgen_has_its_own_scales_window_and_order():
    knobs = load_preset(SAMPLES / "textgen.yaml", strict=True)
    assert active(knobs) == {
        "temperature": 1.3,
        "tail_free_z": 0.9,
        "eta_cutoff": 0.0003,
        "repetition_penalty": 1.15,
        "dry_sequence_breakers": ["\n", ","],
        "penalty_window": 1024,
        "dry_penalty_last_n": 1024,
        "count_prompt": True,
    }
    assert knobs.steps == ("repetition", "eta", "tail_free", "temperature")
    assert knobs.over(Knobs(top_k=20, top_p=0.8)) == knobs  # A preset is whole, so a model's own values stay out.


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("do_sample: false\ntop_k: 1", {"temperature": 0}),
        (
            "dynamic_temperature: true\ndynatemp_low: 0.5\ndynatemp_high: 2",
            {"temperature": 1.25, "dynatemp_range": 0.75},
        ),
        ("dynatemp_low: 0.5\ndynatemp_high: 2", {"temperature": 1, "dynatemp_range": 0}),
        ("repetition_penalty_range: 0", {"penalty_window": 0, "dry_penalty_last_n": 0}),
        ("mirostat_mode: 2", {"mirostat": 2}),
        ("eta_cutoff: 10.5", {"eta_cutoff": 0.00105}),
        ("top_p: 0\ntfs: 1", {"top_p": 1e-9}),
        (
            "top_k: 2\nmin_p: .1\ntfs: .5\nsampler_priority: |-\n  min_p\n  top_k",
            {"steps": ("tail_free", "min_p", "top_k")},
        ),
    ],
)
def test_textgen_values(text, values):
    settings = parse_settings(text, "a.yaml")
    assert (settings.format, settings.warnings) == ("textgen", ())
    assert {name: getattr(settings.effective, name) for name in values} == values


def test_yaml_that_either_program_could_have_written(tmp_path):
    assert parse_settings("top_p: 0.9\nxtc_probability: 0.5", "a.yaml").warnings == ()
    assert parse_settings("eta_cutoff: 3e-4", "a.yaml").effective == Knobs(eta_cutoff=0.0003)
    (doubt,) = parse_settings("repetition_penalty: 1.1\nmin_p: 0.1\ntypical_p: 0.9", "a.yaml").warnings
    assert "repetition_penalty would see the last 1024 tokens and typical would run before min_p" in doubt

    path = tmp_path / "a.yaml"
    path.write_text("eta_cutoff: 0.5")
    with pytest.raises(RequestError, match=r"a\.yaml: eta_cutoff=0\.5: .* units of 1e-4; add the line `trimtab: 1`"):
        load_preset(path)
    assert load_preset(f"textgen:{path}").eta_cutoff == 0.00005
    path.write_text("trimtab: 1\neta_cutoff: 0.5\nrepetition_penalty: 1.1")
    assert load_preset(path, strict=True) == Knobs(eta_cutoff=0.5, repetition_penalty=1.1)


def test_sillytavern_has_its_own_names_and_off_values():
    knobs = load_preset(SAMPLES / "sillytavern.json", strict=True)
    assert active(knobs) == {
        "temperature": 1.4,
        "min_p": 0.08,
        "epsilon_cutoff": 0.0002,
        "repetition_penalty": 1.05,
        "frequency_penalty": 0.2,
        "penalty_window": 512,
        "count_prompt": True,
        "dry_sequence_breakers": ["\n"],
        "banned_tokens": [7, 8],
        "banned_phrases": ["a testament to"],
        "logit_bias": {9: -2},
        "max_output_tokens": 300,
    }
    assert knobs.steps == ("bias", "repetition", "frequency", "temperature", "min_p", "epsilon")
    assert tavern(temperature_last=True).effective.steps[-1] == "temperature"
    assert tavern(json_schema_allow_empty=True).effective.json_schema == {}
    assert tavern(top_k=40.0).effective.top_k == 40
    assert tavern(rep_pen=1, rep_pen_slope=0.7).warnings == ()


def test_dynamic_temperature_replaces_the_plain_one_and_says_so():
    settings = tavern(dynatemp=True)
    assert (settings.effective.temperature, settings.effective.dynatemp_range) == (1, 0.5)
    assert settings.warnings == ("temp does nothing, since dynatemp is on",)


def test_orders_that_disagree_are_named_with_the_fix():
    plain = {"rep_pen": 1, "temp": 2, "min_p": 0.1, "top_k": 5, "sampler_priority": ["temperature", "top_k", "min_p"]}
    assert settings_of(plain | {"samplers": ["top_k", "temperature", "min_p"], "sampler_order": ["?"]}).warnings == ()
    (warning,) = settings_of(plain | {"samplers": ["top_k", "min_p", "temperature"]}).warnings
    assert warning.endswith('tuned on llama.cpp (samplers), add "order": ["top_k", "min_p", "temperature"] to it')
    fixed = settings_of(plain | {"samplers": ["min_p", "temperature"], "order": ["min_p", "top_k"]})
    assert (fixed.effective.steps, fixed.warnings) == (("min_p", "top_k", "temperature"), ())


def test_sillytaverns_other_kinds_of_preset():
    kobold = settings_of({"temp": 2, "rep_pen": 1.1, "typical": 0.5, "sampler_order": [4, 5, 6], "grammar": ""})
    assert (kobold.effective.steps, kobold.warnings) == (("typical", "temperature", "repetition"), ())
    chat = settings_of({"temperature": 0.9, "seed": -1, "openai_max_tokens": 30, "prompts": [], "claude_model": "x"})
    assert (chat.effective, len(chat.warnings)) == (Knobs(temperature=0.9, max_tokens=30), 1)
    export = settings_of({"instruct": {}, "preset": TAVERN})
    assert export.effective == tavern().effective
    assert export.warnings == ("only its sampling settings are read, and not instruct",)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_beams": 4}, "num_beams=4: is not supported"),
        ({"guidance_scale": 1.5}, "guidance_scale=1.5: is not supported"),
        ({"rep_pen_slope": 0.7}, "rep_pen_slope=0.7: is not supported"),
        ({"ban_eos_token": True}, "ban_eos_token=True: is not supported"),
        ({"temp": "0.7"}, "temp='0.7': must be a number"),
        ({"dry_multiplier": 1}, "dry_base=0: must be a number ≥ 1"),
        ({"epsilon_cutoff": -1}, "epsilon_cutoff=-1: must be a number in [0, 10000]"),
        ({"banned_tokens": "delve"}, "the line 'delve' needs SillyTavern's tokenizer"),
        ({"logit_bias": [{"text": "delve", "value": -5}]}, "the text 'delve' needs SillyTavern's tokenizer"),
        ({"dry_sequence_breakers": "[a]"}, "must be strings in double quotes"),
        ({"sampler_priority": ["top_q"]}, "'top_q' is not one of repetition_penalty"),
        ({"dynatemp": True, "min_temp": 3}, "the lowest temperature, 3, is above the highest, 1.5"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, words):
    with pytest.raises(RequestError, match="read as a SillyTavern preset") as caught:
        tavern(**changes)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("body", "api"),
    [
        ({"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 5}, "openai"),
        ({"model": "m", "prompt": "a", "options": {"num_predict": 5}}, "ollama"),
        ({"options": {"num_predict": 5}}, "ollama"),
        ({"prompt": "a", "n_predict": 5}, "llamacpp"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 5}}, "tgi"),
        ({"text": "a", "sampling_params": {"max_new_tokens": 5}}, "sglang"),
        ({"model": "m", "input": "a", "text": {"format": {"type": "text"}}, "max_output_tokens": 5}, "openai"),
        ({"max_tokens": 5}, "trimtab"),
    ],
)
def test_a_request_shows_its_api(body, api):
    settings = settings_of(body)
    assert (settings.format, settings.knobs.max_output_tokens) == (api, 5)


@pytest.mark.parametrize("data", [[], None, {1: 2}])
def test_data_must_be_an_object(data):
    with pytest.raises(RequestError, match="must be an object"):
        settings_of(data)
