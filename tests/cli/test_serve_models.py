"""How `trimtab serve` makes its models of arguments, files and flags."""

import gc

import httpx
import pytest

from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.local.engines.account import Need
from trimtab.server.limits import Limits
from trimtab.server.opening import local_backend, pool_of
from trimtab.server.specs import ModelSpec


@pytest.fixture
def served(trimtab_command, monkeypatch, tmp_path):
    """Runs the command, and asks its server for each of some models. Returns the replies, and what was loaded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr("trimtab.local.engines.embedding.sources.has_recipe", lambda source: False)
    monkeypatch.setattr("trimtab.server.opening._with_its_kind", lambda spec: spec)
    monkeypatch.setattr("trimtab.server.opening._need_of", lambda spec, share: Need(0))
    loads = {}

    def open_model(source, options, draft, *, preset, **settings):
        loads[source] = options
        return scripted_model(f"I am {source}", preset=preset)

    monkeypatch.setattr("trimtab.local.loading.open_model", open_model)

    def run(*arguments, ask):
        replies = []

        class Visited:
            def __init__(self, service, *rest):
                self.models = service.models

            def run_until_told(self):
                with serve(getattr(self.models, "_backend", self.models)) as url:
                    for name in ask:
                        body = {"model": name, "prompt": "x"}
                        replies.append(httpx.post(f"{url}/v1/completions", json=body, trust_env=False).json())

        monkeypatch.setattr("trimtab.server.run.Server", Visited)
        outcome = trimtab_command("serve", "--port", 0, *arguments)
        assert outcome.status == 0, outcome.err
        return [(reply["model"], reply["choices"][0]["text"], reply.get("warnings")) for reply in replies], loads

    return run


@pytest.mark.parametrize(
    "arguments", [["x", "--alias", "chat"], ["-m", "x", "--served-model-name", "chat"], ["chat=x"]]
)
def test_one_model_takes_a_name_and_answers_to_any(served, arguments):
    (named, other), _ = served(*arguments, ask=["chat", "gpt-4"])
    assert named == ("chat", "I am x", None)
    assert other == ("chat", "I am x", ["the model 'gpt-4' is not served; chat answered"])


@pytest.mark.parametrize("arguments", [["models.yaml"], ["--models", "models.yaml"]])
def test_a_file_gives_each_model_its_settings_over_the_flags(served, tmp_path, arguments):
    (tmp_path / "models.yaml").write_text("models:\n  a: x\n  b: {model: z, slots: 1, knobs: {max_tokens: 1}}\n  c: y")
    replies, loads = served(*arguments, "--slots", 2, "--max-tokens", 4, ask=["a", "b"])
    assert replies == [("a", "I am", None), ("b", "I", None)]
    assert {source: options.slots for source, options in loads.items()} == {"x": 2, "z": 1}


def test_the_variable_holds_one_path_with_spaces_or_several_named_models(served, monkeypatch):
    monkeypatch.setenv("TRIMTAB_MODEL", "my model")
    assert served(ask=[None])[0] == [("my model", "I am my model", None)]
    monkeypatch.setenv("TRIMTAB_MODEL", "a=x b=z")
    assert served(ask=["b"])[0] == [("b", "I am z", None)]


def test_a_gateway_serves_several_of_its_upstreams_models(served):
    def opening(spec, thread):
        return local_backend(spec, thread, limits=Limits())

    with pool_of([ModelSpec(name, name) for name in "xz"], opening, 2, 60, Limits()) as pool, serve(pool) as url:
        replies, _ = served("a=x", "z", "--upstream", url, "--upstream-dialect", "openai", ask=["a", "z"])
    assert [reply[:2] for reply in replies] == [("a", "I am x"), ("z", "I am z")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("serve a=x a=y", "two models are named"),
        ("serve x y --alias z", "--alias is for one model"),
        ("serve x absent.gguf", "no such file"),
        ("serve x y --keep-alive soon", "--keep-alive='soon'"),
        ("serve x --models m.yaml", "give no MODEL"),
        ("serve absent.yaml", "absent.yaml: No such file"),
        ("run x Hi --alias z", "it is for trimtab serve"),
    ],
)
def test_a_mistake_stops_the_start(trimtab_command, arguments, cause):
    status, _, err = trimtab_command(*arguments.split())
    assert (status, cause in err) == (2, True)
