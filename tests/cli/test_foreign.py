import pytest

from tests.scripted import scripted_model
from trimtab.cli.loading import DEFAULT_MODEL
from trimtab.local.engines.protocol import ALL_LAYERS


@pytest.fixture
def loads(monkeypatch):
    """The source and the options of each `load`."""
    seen = []

    def load(source, **options):
        seen.append({"source": source, **options})
        return scripted_model()

    monkeypatch.setattr("trimtab.local.loading.load", load)
    return seen


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--ctx-size 512", {"context": 512}),
        ("-c 0", {"context": None}),
        ("--max-model-len=512 --context 512", {"context": 512}),
        ("-np 2 -t 3", {"slots": 2, "threads": 3}),
        ("-ngl 0", {"gpu_layers": 0}),
        ("-ngl 20", {"gpu_layers": 20}),
        ("--gpu-layers all", {"gpu_layers": ALL_LAYERS}),
        ("--n-gpu-layers -1 --device cuda:1", {"gpu_layers": None, "device": "cuda:1"}),
    ],
)
def test_other_servers_flags_work(trimtab_command, loads, flags, options):
    assert trimtab_command("run", "any", "Hi", *flags.split()).status == 0
    assert options.items() <= loads[0].items()


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("-ngl half", "a number of layers, auto or all"),
        ("--ctx-size 512 --context 256", "give one of them"),
        ("--jinja", "leave it out"),
        ("-tp 2", "gateway"),
        ("-hf owner/name", "name the model by itself"),
    ],
)
def test_or_else_they_get_a_hint(trimtab_command, flags, hint):
    status, _, err = trimtab_command("serve", *flags.split())
    assert (status, hint in err) == (2, True)


@pytest.mark.parametrize("prompt", ["Name a tree.", "Why?", "Hello.", "你好", "What is 1/2 of a.txt", "word " * 100])
def test_a_lone_sentence_is_a_prompt_for_the_default_model(trimtab_command, loads, prompt):
    assert trimtab_command("run", prompt).out == "Hello there\n"
    assert loads[0]["source"] == DEFAULT_MODEL


@pytest.mark.parametrize("source", ["gpt2", "owner/name-GGUF:Q4_K_M", "my models/a.gguf", "./a b", "a folder"])
def test_what_can_be_a_model_is_one(trimtab_command, loads, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a folder").mkdir()
    trimtab_command("run", source, stdin=b"Hi")
    assert loads[0]["source"] == source
