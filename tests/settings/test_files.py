"""From bytes to knobs: encodings, syntaxes, and what is refused as ambiguous or too large."""

import codecs
import logging

import pytest

from tests.settings import SAMPLES
from trimtab import Knobs, RequestError
from trimtab.apis.settings import load_preset, parse_settings, read_settings

# Users store files like own.*, so this meaning of format version 1 may never change.
OWN = Knobs(
    temperature=0.7,
    min_p=0.001,
    max_output_tokens=200,
    ignore_eos=False,
    stop=["\n\n", "Fin é"],
    logit_bias={42: -1.5},
    order=["min_p", "temperature"],
    answer_top_k=20,
)
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-le"),
    "no last newline": lambda text: f"\n\n{text.rstrip()}".encode(),
}


def refusal(text, name, form=None):
    with pytest.raises(RequestError) as caught:
        parse_settings(text, name, form)
    assert str(caught.value).startswith(name)
    assert len(str(caught.value)) < 500
    return str(caught.value).removeprefix(name)


@pytest.mark.parametrize("name", ["own.json", "own.yaml", "own.toml"])
def test_format_version_1_is_pinned(name):
    assert load_preset(SAMPLES / name, strict=True) == load_preset(str(SAMPLES / name)) == OWN


@pytest.mark.parametrize("sample", sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def test_neither_the_way_of_saving_nor_the_name_matters(sample, tmp_path):
    clean = read_settings(sample)
    for way, save in SAVED_AS.items():
        for path in (tmp_path / sample.name, tmp_path / "settings.txt"):
            path.write_bytes(save(sample.read_text(encoding="utf-8")))
            read = read_settings(path)
            assert (read.format, read.effective, read.warnings) == (clean.format, clean.effective, clean.warnings), way


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("n: 2\nseed: ~\ntop_p: 1E-1\nmin_p: +5.e-2", {"n": 2, "top_p": 0.1, "min_p": 0.05}),
        ("stop: ['no', \"010\", 2025-01-01, y, 'a: b']", {"stop": ["no", "010", "2025-01-01", "y", "a: b"]}),
        ("---\nstop: &ends [a]\nbanned_phrases: *ends\n...", {"stop": ["a"], "banned_phrases": ["a"]}),
        ("grammar: |\n  root ::= yes\n", {"grammar": "root ::= yes\n"}),
        ("banned_tokens: [1,2]", {"banned_tokens": [1, 2]}),
        ("{}", {}),
    ],
)
def test_yaml_is_read_as_it_looks(text, values):
    assert parse_settings(text, "a.yaml").knobs == Knobs(**values)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"top_k": 1, "top_k": 2}', ": top_k: appears twice, as 1 and 2"),
        ("a.yaml", "top_k: 1\n'top_k': 2", ": line 2: top_k: appears twice"),
        ("a.yaml", "logit_bias: {1: 1, '1': 2}", ": line 1: logit_bias.1: appears twice"),
        ("a.toml", "top_k = 1\ntop_k = 2", ": line 2: is not valid TOML near 'top_k = 2': the key appears twice"),
        ("Modelfile", "PARAMETER top_k 1\nPARAMETER top_k 2", ": line 2: top_k: appears twice"),
        ("a.yaml", "ignore_eos: no", ": line 1: ignore_eos: no is ambiguous: it is text to some readers and a bool"),
        ("a.yaml", "stop: [a, Off]", ": line 1: stop: Off is ambiguous"),
        ("a.yaml", "top_k: 010", ": line 1: top_k: 010 is ambiguous: it is octal"),
        ("a.yaml", "seed: 0x1F", ": line 1: seed: 0x1F is ambiguous"),
        ("a.yaml", "\nstop: 1:30", ": line 2: stop: 1:30 is ambiguous: it is a number in base 60"),
        ("a.yaml", "max_tokens: 1_000", ": line 1: max_tokens: 1_000 is ambiguous"),
        ("a.yaml", "stop: ###", ": line 1: stop: has no value"),
        ("a.yaml", "top_p: 0,9", ": line 1: top_p: 0,9 is ambiguous: a decimal comma"),
        ("a.yaml", "{temperature: 0,7}", ": line 1: temperature: a decimal comma"),
        ("a.json", '{"top_p": 0,9}', ": line 1: is not valid JSON near '{\"top_p\": 0,9}': a decimal comma"),
        ("a.toml", "top_p = 0,9", ": line 1: is not valid TOML near 'top_p = 0,9': a decimal comma"),
        ("Modelfile", "PARAMETER top_p 0,9", ": line 1: top_p: 0,9 is ambiguous: a decimal comma"),
        ("a.yaml", "top_k: 1\n---\ntop_k: 2", ": line 2: a second document"),
        ("a.yaml", "top_k: !!python/name:os.system", ": line 1: top_k: the tag"),
        ("a.yaml", "stop: &a [*a]", ": line 1: stop: *a is an alias of nothing before it"),
        ("a.yaml", "<<: {top_k: 1}", ": line 1: a key must be plain text"),
        ("a.yaml", "top_k: 1\n\ttop_p: 1", ": line 2: is not valid YAML"),
        ("a.yaml", "stop: \x00", ": is not valid YAML: it holds a control character"),
        ("a.yaml", "top_p:0.9", ": must hold keys with their values, and holds 'top_p:0.9'"),
        ("a.yaml", "# nothing", ": is empty"),
        ("a.json", " \n", ": is empty"),
        ("a.json", "[1]", ": must hold keys with their values"),
        ("a.json", '{\n"top_k": 1 // one\n}', ": line 2: is not valid JSON near '\"top_k\": 1 // one': // and /*"),
        ("a.json", '{"n": 1,\n}', ": line 2: is not valid JSON near '}': remove the comma"),
        ("a.json", "{“n”: 1}", ": line 1: is not valid JSON near '{“n”: 1}': write straight quotes"),
        ("a.yaml", "```yaml\nn: 1\n```", ": line 1: is not valid YAML near '```yaml': remove the Markdown fence"),
        ("a.yaml", "n:\xa01\nseed: 1", ": line 2: is not valid YAML near 'seed: 1': a no-break space follows a key"),
        ("a.txt", "top_p 0.9", ": is not JSON, YAML, TOML or a Modelfile"),
        ("Modelfile", 'FROM a\nSYSTEM """b\n"', ": line 2: SYSTEM: its quote is never closed"),
        ("Modelfile", "FROM a\nPARAMETER top_k\nFROM b", ": line 2: top_k: has no value"),
        ("Modelfile", "FROM a\nPARAMETRE top_k 1", ": line 2: PARAMETRE: is not an instruction"),
        ("a.json", '{"top_p": NaN}', ", read as Trimtab's own settings: top_p=nan: must be a number"),
        ("a.yaml", "top_p: .inf", ", read as Trimtab's own settings: top_p=inf: must be a number"),
        ("a.toml", "seed = 2025-01-01", ", read as Trimtab's own settings: seed=datetime.date(2025, 1, 1): must be"),
        ("a.toml", "trimtab = 2", ", read as Trimtab's own settings: trimtab=2: must be 1"),
        ("a.toml", "trimtab = true", ", read as Trimtab's own settings: trimtab=True: must be 1"),
        ("a.toml", "temp = 1\nhue = 2", ", read as Trimtab's own settings:\n  temp=1: is not a knob; did you mean"),
    ],
)
def test_a_refusal_names_the_file_the_key_and_the_cause(name, text, message):
    assert refusal(text, name).startswith(message)


def chain(link):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} {link.replace('*', f'*a{n}')}\n" for n in range(500))


EXCESSIVE = {
    "aliases.yaml": (chain("[*, *, *, *, *, *, *, *, *]"), "too large"),
    "long-aliases.yaml": (f"a: &a {'x' * 100_000}\nstop: [{'*a, ' * 1000}]", "too large"),
    "deep-aliases.yaml": (chain("[*]"), "nested too deeply"),
    "deep.yaml": ("stop: " + "[" * 100_000, "nest"),  # The parser may notice first, in its own words.
    "deep.json": ('{"stop": ' + "[" * 100_000, "nested too deeply"),
    "deep.toml": ("stop = " + "[" * 100_000, "nested too deeply"),
    "dotted.toml": ("a." * 100_000 + "a = 1", "nested too deeply"),
    "long.toml": ("#" * 2**21, "is over 1 MB"),
    "digits.json": ('{"top_k": ' + "9" * 10_000 + "}", "10000 digits is too long"),
    "digits.yaml": ("top_k: " + "9" * 100_000, "100000 digits is too long"),
    "digits.toml": ("top_k = 0x" + "f" * 10_000, "too large"),
}


@pytest.mark.parametrize("name", EXCESSIVE)
def test_work_is_bounded(name):
    text, words = EXCESSIVE[name]
    assert words in refusal(text, name)


def test_a_file_of_something_else_gets_a_short_answer():
    with pytest.raises(RequestError, match=r"word99=99: is not a knob\n  and 900 more$"):
        parse_settings("".join(f"word{index} = {index}\n" for index in range(1000)), "vocabulary.toml")


def test_files_that_cannot_be_read(tmp_path):
    (tmp_path / "latin.yaml").write_bytes("stop: é".encode("latin-1"))
    with (tmp_path / "model.gguf").open("wb") as model:
        model.truncate(17 << 20)
    cases = {
        "latin.yaml": "is not UTF-8",
        "model.gguf": "larger than 16 MB",
        "no.json": "No such file",
        "": "directory",
    }
    for name, words in cases.items():
        with pytest.raises(RequestError, match=words) as caught:
            load_preset(tmp_path / name)
        assert str(caught.value).startswith(str(tmp_path / name))


def test_a_preset_is_a_name_or_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("llamacpp", "mine"):
        (tmp_path / name).write_text("top_k: 3")
    assert load_preset("llamacpp") == Knobs.preset("llamacpp")
    assert load_preset("./llamacpp") == load_preset("mine") == Knobs(top_k=3)
    with pytest.raises(RequestError, match="'llamacp': is neither a file nor one of llamacpp, llamasharp"):
        load_preset("llamacp")


def test_a_presets_warnings_are_logged_or_strictly_refused(caplog):
    with caplog.at_level(logging.WARNING):
        load_preset(SAMPLES / "Modelfile")
    assert caplog.messages == [f"{SAMPLES / 'Modelfile'}: SYSTEM is not applied, since it is not a PARAMETER"]
    with pytest.raises(RequestError, match="SYSTEM is not applied"):
        load_preset(SAMPLES / "Modelfile", strict=True)
    with pytest.raises(RequestError, match="is a request to Ollama; its knobs"):
        load_preset(SAMPLES / "request.json", strict=True)
