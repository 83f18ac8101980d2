import json

import pytest

from tests.conftest import SMOL
from tests.pictures.files import noise
from tests.scripted import scripted_model
from trimtab import Knobs


@pytest.fixture
def engine(monkeypatch):
    with scripted_model(infill=True) as model:
        monkeypatch.setattr("trimtab.local.loading.load", lambda *arguments, **options: model)
        yield model.engine


def test_the_real_model_answers_as_it_does_in_python(trimtab_command, smol):
    flags = ["--threads", 1, "--context", 1024, "--seed", 5, "--max-tokens", 6]
    status, out, _ = trimtab_command("run", SMOL, "Name a tree.", *flags)
    expected = smol.chat([{"role": "user", "content": "Name a tree."}], Knobs(seed=5, max_tokens=6)).text
    assert (status, out) == (0, expected + "\n")


def test_standard_input_is_the_prompt_and_the_seed_is_reported(trimtab_command, engine):
    status, out, err = trimtab_command("run", "any", "--system", "Be brief.", stdin="\ufeffHé".encode())
    assert (status, out, "[seed " in err) == (0, "Hello there\n", True)
    assert engine.text_in().startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHé<|im_end|>")


@pytest.mark.parametrize(
    ("flags", "prompt"), [(["--raw"], "a = "), (["--suffix", ";"], "<|fim_prefix|>a = <|fim_suffix|>;<|fim_middle|>")]
)
def test_raw_and_infill_prompts_skip_the_chat_template(trimtab_command, engine, flags, prompt):
    assert trimtab_command("run", "any", "a = ", *flags).out == "Hello there\n"
    assert engine.text_in().startswith(prompt + "Hello")


def test_every_choice_is_printed(trimtab_command, engine):
    assert trimtab_command("run", "any", "Hi", "-n", 3).out == "Hello there\n" * 3


def test_logprobs_come_as_json(trimtab_command, engine):
    assert trimtab_command("run", "any", "Hi", "--logprobs", 1).status == 2
    [choice] = json.loads(trimtab_command("run", "any", "Hi", "--logprobs", 1, "--json").out)["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["Hello", " there"]


def test_a_bad_knob_exits_with_2_before_any_model_is_sought(trimtab_command):
    status, out, err = trimtab_command("run", "absent.gguf", "Hi", "--top-p", 0, "--min-p", 2)
    assert (status, out) == (2, "")
    assert [line.partition(":")[2].split(":")[0] for line in err.splitlines()] == [" --top-p=0", " --min-p=2"]


def test_a_missing_model_exits_with_1_and_no_traceback(trimtab_command, tmp_path):
    status, _, err = trimtab_command("run", tmp_path / "absent.gguf", "Hi")
    assert (status, "absent.gguf" in err, "Traceback" in err) == (1, True, False)


def test_a_picture_needs_a_model_that_sees(trimtab_command, engine, tmp_path):
    noise(30, 20).save(tmp_path / "a.png")
    status, _, err = trimtab_command("run", "any", "Hi", "--image", tmp_path / "a.png")
    assert (status, "a model that can see" in err) == (2, True)
    status, _, err = trimtab_command("run", "any", "Hi", "--image", tmp_path / "absent.png")
    assert (status, "absent.png" in err) == (2, True)


def test_pictures_and_an_adapter_reach_the_model(trimtab_command, monkeypatch, tmp_path):
    noise(30, 20).save(tmp_path / "a.png")
    asked = {}
    with scripted_model(None, sees=True, adapters=["pirate"]) as model:
        message = [{"role": "user", "content": "Hi", "images": [tmp_path / "a.png"]}]
        adapted, plain = (model.chat(message, lora=lora, seed=1, max_tokens=20).text for lora in ("pirate", None))
        monkeypatch.setattr("trimtab.local.loading.load", lambda _, **options: asked.update(options) or model)
        flags = ["--image", tmp_path / "a.png", "--lora", "./pirate.gguf", "--seed", 1, "--max-tokens", 20]
        assert trimtab_command("run", "any", "Hi", *flags, "--lora", "b=./b").status == 2
        assert trimtab_command("run", "any", "Hi", *flags).out == adapted + "\n" != plain + "\n"
    assert asked["lora"] == {"pirate": "./pirate.gguf"}


@pytest.mark.parametrize(
    "name", ["owner/name@v1.0:Q4_K_M", "https://hf.co/owner/name/resolve/main/m.gguf?download=true"]
)
def test_a_lone_name_with_a_revision_or_an_address_is_no_prompt(trimtab_command, monkeypatch, name):
    sought = []
    with scripted_model() as model:
        monkeypatch.setattr("trimtab.local.loading.load", lambda source, **_: sought.append(source) or model)
        trimtab_command("run", name, stdin=b"Hi")
    assert sought == [name]
