import json

import pytest

from trimtab import Knobs, RequestError
from trimtab.core.durations import FOREVER
from trimtab.server.models_file import read_models_file
from trimtab.server.specs import ModelSpec, specs_of_arguments

YAML = """\
trimtab: 1
models:
  chat:
    model: chat.gguf
    preset: warm.json
    knobs: {top_k: 5}
    chat_template: chat.jinja
    context: 512
    keep_alive: -1
  embed: owner/name
"""
TOML = """\
[models]
chat = {model = "chat.gguf", preset = "warm.json", knobs.top_k = 5, chat_template = "chat.jinja", context = 512, keep_alive = -1}
embed = "owner/name"
"""  # noqa: E501 - an inline table is one line.


@pytest.fixture
def read(tmp_path):
    (tmp_path / "chat.gguf").touch()
    (tmp_path / "warm.json").write_text('{"temperature": 0.7, "top_k": 9}')
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")

    def read_file(text, name="models.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_models_file(tmp_path / name, strict=False)

    return read_file


@pytest.mark.parametrize(
    "file", [(YAML,), (TOML, "models.toml"), (YAML.replace("\n", "\r\n"), "models.yml", "utf-16"), (TOML, "models")]
)
def test_paths_count_from_the_files_folder(read, tmp_path, file):
    options = {"chat_template": "{{ messages[0].content }}", "context": 512}
    assert read(*file) == [
        ModelSpec("chat", str(tmp_path / "chat.gguf"), options, Knobs(temperature=0.7, top_k=5), FOREVER),
        ModelSpec("embed", "owner/name"),
    ]


def test_no_path_counts_from_the_working_folder(read, tmp_path, monkeypatch):
    (tmp_path / "builds").mkdir()
    (tmp_path / "builds/other.gguf").touch()
    monkeypatch.chdir(tmp_path / "builds")
    specs = read("models: {a: 'builds:Q8_0', b: 'owner/name@v1:m.gguf'}")
    assert [spec.source for spec in specs] == [f"{tmp_path}/builds:Q8_0", "owner/name@v1:m.gguf"]
    with pytest.raises(RequestError, match="no such file"):
        read("models: {a: other.gguf}")


def test_the_default_model_can_be_named(read):
    assert [spec.name for spec in read(YAML + "default: embed")] == ["embed", "chat"]


def test_a_models_own_settings_win_over_the_flags(read):
    chat = read(YAML)[0].over({"context": 64, "slots": 2}, Knobs(top_k=1, min_p=0.1), strict=False, several=True)
    assert (chat.options["context"], chat.options["slots"]) == (512, 2)
    assert chat.knobs == Knobs(temperature=0.7, top_k=5, min_p=0.1)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"model": "a", "contxt": 5}, "did you mean context"),
        ({"model": "a", "temperature": 1}, "a knob goes under knobs"),
        ({"model": "a", "knobs": {"top_p": 2}}, "top_p=2"),
        ({"model": "a", "slots": "4"}, "slots='4'"),
        ({"model": "a", "keep_alive": "5 minutes"}, "keep_alive="),
        ({"model": "a", "preset": "absent.yaml"}, "absent.yaml"),
        ({"model": "a", "infill_template": "absent"}, "absent"),
        ({"model": "a", "reasoning_markers": "<think>"}, "two strings"),
        ({"context": 512}, "model=None"),
        ("absent.gguf", "no such file"),
        (["a"], "must be a model"),
    ],
)
def test_a_mistake_names_its_place(read, entry, cause):
    with pytest.raises(RequestError, match=rf"models\.json: models\.chat: .*{cause}"):
        read(json.dumps({"models": {"chat": entry}}), "models.json")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("trimtab: 2\nmodels: {a: b}", "must be 1"),
        ("chat: a", "'chat' is not a key"),
        ("models: []", "must map each name"),
        ("models:\n  a: b\n  a: c", "twice"),
    ],
)
def test_a_file_of_another_shape_is_refused(read, text, cause):
    with pytest.raises(RequestError, match=cause):
        read(text)


def test_an_argument_may_name_its_model(tmp_path):
    (path := tmp_path / "lr=3.gguf").touch()
    specs = specs_of_arguments(["owner/name:Q8_0", f"code:7b={path}", str(path)])
    assert [(spec.name, spec.source) for spec in specs] == [
        ("owner/name:Q8_0", "owner/name:Q8_0"),
        ("code:7b", str(path)),
        ("lr=3.gguf", str(path)),
    ]
    with pytest.raises(RequestError, match="two models are named 'a'"):
        specs_of_arguments(["a=x", "a=y"])
