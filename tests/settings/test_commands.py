import io
import json
import subprocess
import sys

import pytest

from tests.cli.conftest import trimtab_command  # noqa: F401
from tests.settings import SAMPLES
from trimtab.apis.settings import load_preset
from trimtab.apis.settings.reading import FORMATS

REQUEST = SAMPLES / "request.json"


@pytest.fixture
def command(trimtab_command):  # noqa: F811
    return trimtab_command


def test_explain_prints_knobs_sources_steps_and_advice(command):
    body = '{"temperature": 0, "top_p": 0.9, "min_p": 0, "max_tokens": 9, "max_new_tokens": 8, "top_k": 3}'
    assert command("explain", "--top-k", "0", stdin=body.encode("utf-16")) == (
        0,
        """\
standard input: read as Trimtab's own settings

Knobs
  temperature        0.0  file
  top_p              0.9  file
  max_output_tokens  8    file, as max_new_tokens

Set to off, or to the default
  flags: top_k
  file: min_p

Overridden
  top_k  3  file

Steps
  1.  greedy

Warnings
  standard input: max_new_tokens=8 wins over its alias max_tokens=9

Advice
  top_p does nothing, since temperature 0 takes the best token
""",
        "",
    )


@pytest.mark.parametrize(
    "arguments",
    [["llamacpp"], ["--preset", "llamacpp"], ["--top-k", "40"], ['{"prompt": "a"}', "--from", "llamacpp"], [REQUEST]],
)
def test_explain_takes_every_kind_of_source(command, arguments):
    outcome = command("explain", *arguments, "--json", stdin=None)
    assert json.loads(outcome.out)["knobs"]["top_k"]["value"] == 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["explain"], "there is nothing to explain"),
        (["explain", "-"], "standard input: is empty"),
        (["explain", "missing.yaml"], "missing.yaml: No such file"),
        (["explain", '{"top_p": 0, "n": 0}'], "\n  top_p=0: must be a number in (0, 1]"),
        (["explain", REQUEST, "--from", "olama"], "'olama': must be one of trimtab"),
        (["explain", SAMPLES / "Modelfile", "--from", "tgi"], "is a Modelfile, and cannot be read as tgi"),
        (["explain", "--top-p", "2"], "--top-p=2: must be"),
        (["translate", "--to", "tgi"], "there is nothing to translate"),
        (["translate", REQUEST, "--to", "gemini"], "'gemini': must be one of"),
        (["translate", '{"xtc_probability": 1}', "--to", "openai", "--strict"], "xtc_probability"),
    ],
)
def test_a_fault_exits_with_2_and_prints_no_result(command, arguments, words):
    outcome = command(*arguments)
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


def test_strict_fails_on_advice(command):
    assert command("explain", "--dry-base", "2").status == command("explain", "--top-k", "2", "--strict").status == 0
    assert command("explain", "--dry-base", "2", "--strict").status == 2


def test_text_that_utf8_cannot_hold_is_still_explained(command):
    assert command("explain", r'{"model": "m", "\ud800": 1}').status == 0


def test_explain_writes_to_any_stream(command, monkeypatch):
    for stream, shown in ((io.StringIO(), "é"), (io.TextIOWrapper(io.BytesIO(), "ascii"), r"\xe9")):
        monkeypatch.setattr(sys, "stdout", stream)
        assert command("explain", "--stop", "é").status == 0
        stream.seek(0)
        assert f'stop  ["{shown}"]' in stream.read()


def test_translate_keeps_the_body_apart_from_the_losses(command):
    plain = command("translate", REQUEST, "--to", "openai")
    body = json.loads(plain.out)
    assert (body["temperature"], body["messages"][0]["content"]) == (0.5, "When is high water?")
    assert "read as a request to Ollama" in plain.err
    assert "top_k" in plain.err  # Ollama's default, which OpenAI cannot follow.
    whole = command("translate", "--from", "ollama", "--to", "openai", "--json", stdin=REQUEST.read_bytes())
    result = json.loads(whole.out)
    assert (result["from"], result["route"], result["body"], whole.err) == ("ollama", "/v1/chat/completions", body, "")
    assert ("top_k", "impossible") in [(loss["knob"], loss["kind"]) for loss in result["losses"]]


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_a_file_translated_to_trimtabs_own_form_runs_the_same_steps(command, sample):
    own = command("translate", sample, "--to", "trimtab").out
    before, after = (json.loads(command("explain", source, "--json").out) for source in (sample, own))
    assert (after["steps"], after["stages"]) == (before["steps"], before["stages"])


def test_a_settings_file_becomes_an_equal_file_of_trimtabs_own(command, tmp_path):
    path = tmp_path / "own.json"
    path.write_text(command("translate", SAMPLES / "textgen.yaml", "--to", "trimtab").out)
    assert load_preset(path) == load_preset(SAMPLES / "textgen.yaml")


def test_the_help_names_every_format(command):
    for name in ("explain", "translate"):
        text = command(name, "--help").out
        assert [form for form in FORMATS if form not in text] == []


def test_explain_loads_nothing_heavy():
    code = (
        "import atexit, sys, trimtab.cli, trimtab.apis.settings.explanation;"
        "print('pydantic' in sys.modules);"  # Typer itself may load it, once it parses arguments.
        "heavy = {'numpy', 'numba', 'fastapi', 'httpx', 'jinja2', 'rich', 'yaml'};"
        "atexit.register(lambda: print(sorted(heavy & set(sys.modules)))); trimtab.cli.main(sys.argv[1:])"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "explain", REQUEST], text=True)
    first, *_, last = output.splitlines()
    assert (first, last) == ("False", "[]")
