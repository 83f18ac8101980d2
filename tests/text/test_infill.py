import json
import os
from contextlib import closing
from pathlib import Path

import pytest

from tests.scripted import CONTROLS, INFILL_CONTROLS, scripted_model, small_tokenizer
from tests.text.conftest import sentencepiece
from trimtab import RequestError, TrimtabWarning
from trimtab.infill import detect_template, get_template, load_template, register_template, template_names
from trimtab.text.infill import registry
from trimtab.text.infill.builder import InfillBuilder
from trimtab.text.infill.prompt import File, Infill

QWEN = "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"
# Each built-in's prompt for one file, and then for a project.
PROMPTS = {
    "deepseek_coder": (
        "<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>",
        "<｜fim▁begin｜>#o\nT\n#f\nP<｜fim▁hole｜>S<｜fim▁end｜>",
    ),
    "star_coder": (
        "<fim_prefix>P<fim_suffix>S<fim_middle>",
        "<repo_name>r<file_sep>o\nT<file_sep><fim_prefix>f\nP<fim_suffix>S<fim_middle>",
    ),
    "qwen_coder": (QWEN, f"<|repo_name|>r\n<|file_sep|>o\nT\n<|file_sep|>f\n{QWEN}"),
    "santa_coder": ("<fim-prefix>P<fim-suffix>S<fim-middle>", "<fim-prefix>o\nT\n\nf\nP<fim-suffix>S<fim-middle>"),
    "code_llama": ("▁<PRE>P▁<SUF>S▁<MID>", "▁<PRE>o\nT\n\nf\nP▁<SUF>S▁<MID>"),
    "code_llama_spm": ("▁<PRE>▁<SUF>S▁<MID>P", "▁<PRE>▁<SUF>S▁<MID>o\nT\n\nf\nP"),
    "code_gemma": (QWEN, f"o\nT<|file_separator|>f\n{QWEN}"),
    "codestral": ("[SUFFIX]S[PREFIX]P", "[SUFFIX]S[PREFIX]+++++ o\nT\n\n+++++ f\nP"),
    "seed_coder": (
        "<[fim-suffix]>S<[fim-prefix]>P<[fim-middle]>",
        "<[fim-suffix]>S<[fim-prefix]>o\nT\n\nf\nP<[fim-middle]>",
    ),
    "mellum": (
        "<fim_suffix>S<fim_prefix>P<fim_middle>",
        "<filename>o\nT\n<filename>f\n<fim_suffix>S<fim_prefix>P<fim_middle>",
    ),
}
PROJECT = Infill("P", "S", [File("o", "T")], "f", "r")
OWN = {"markers": {"hole": "<▁>"}, "layout": "{suffix}\n<hole>{prefix}"}
OWN_TOML = 'markers = { hole = "<▁>" }\nlayout = """{suffix}\n<hole>{prefix}"""\n'


def markers_of(name):
    return tuple(get_template(name).markers.values())


def prompt_of(name, tokenizer, infill, room=1000):
    return InfillBuilder(get_template(name), tokenizer).build(infill, room)


@pytest.mark.parametrize("name", template_names())
def test_each_layout_and_its_detection(name):
    tokenizer = small_tokenizer(controls=CONTROLS + markers_of(name))
    for infill, text in zip((Infill("P", "S"), PROJECT), PROMPTS[name], strict=True):
        assert prompt_of(name, tokenizer, infill).tokens == tokenizer.encode(text, parse_special=True)
    assert detect_template(tokenizer, f"Maker/{name.title()}-7B").name == name.removesuffix("_spm")


def test_markers_alone_do_not_prove_codestral_or_mellum():
    assert detect_template(small_tokenizer(controls=markers_of("codestral")), "Mistral-7B") is None
    assert detect_template(small_tokenizer(controls=markers_of("mellum")), "StarCoderBase").name == "star_coder"


def test_a_vocabulary_without_project_markers_gets_plain_headings():
    tokenizer = small_tokenizer(controls=INFILL_CONTROLS[:3])
    assert tokenizer.decode(prompt_of("qwen_coder", tokenizer, PROJECT).tokens) == QWEN.replace("P", "o\nT\n\nf\nP")
    with pytest.raises(RequestError, match="needs <fim_prefix>, <fim_suffix>, <fim_middle>"):
        prompt_of("star_coder", tokenizer, PROJECT)


@pytest.mark.parametrize("kind", ["controls", "words"])
def test_typed_markers_stay_text(kind):
    tokenizer, typed = small_tokenizer(**{kind: INFILL_CONTROLS}), "".join(INFILL_CONTROLS)
    tokens = prompt_of("qwen_coder", tokenizer, Infill(typed, typed, [File(typed, typed)], typed, typed)).tokens
    assert sum(token > 255 for token in tokens) == 6
    assert tokenizer.decode(tokens).count(typed) == 6


def test_sentencepiece_gets_one_bos_and_no_stray_space():
    tokenizer = sentencepiece(markers_of("code_llama") + INFILL_CONTROLS)

    def text(name, infill):
        return tokenizer.decode(prompt_of(name, tokenizer, infill).tokens)

    assert text("qwen_coder", Infill("P", "S")) == f"<s>{QWEN}"
    assert text("code_llama", Infill("a", "b")) == "<s>▁<PRE> a▁<SUF>b▁<MID>"
    assert text("code_llama", PROJECT) == "<s>" + PROMPTS["code_llama"][1]


@pytest.mark.parametrize(
    ("prefix", "suffix", "kept"), [(500, 500, (74, 25)), (500, 5, (92, 5)), (5, 500, (5, 95)), (10**6, 0, (98, 0))]
)
def test_long_text_is_trimmed_far_from_the_cursor(prefix, suffix, kept):
    tokenizer = small_tokenizer(controls=INFILL_CONTROLS)
    infill = Infill("1" * (prefix - 1) + "2", ("3" + "4" * suffix)[:suffix])
    tokens, _, trimmed = prompt_of("qwen_coder", tokenizer, infill, 103)
    assert tokenizer.decode(tokens) == QWEN.replace("P", infill.prefix[-kept[0] :]).replace(
        "S", infill.suffix[: kept[1]]
    )
    assert ("prefix" in trimmed, "suffix" in trimmed) == (prefix > kept[0], suffix > kept[1])
    assert trimmed.startswith("at least") == (prefix == 10**6)


def test_a_model_fills_in_ends_at_a_marker_and_reports_what_it_left_out():
    with scripted_model("middle<|file_sep|>more", infill=True, context=100) as model:
        assert (model.infill("P", "").text, model.engine.text_in()) == ("middle", QWEN.replace("S", "") + "middle")
        with pytest.warns(TrimtabWarning, match="leaves out 1 of the other files"):
            result = model.infill("P", "S", files={"far": "1" * 30, "near": "2" * 30})
        assert (result.start.truncated, "near" in model.engine.text_in(1)) == (True, True)
        with pytest.raises(RequestError, match="suffix=None"):
            model.infill("P", None)
    with scripted_model() as model, pytest.raises(RequestError, match="suffix needs an infill template"):
        model.infill("P", "S")


def test_registering_twice_needs_an_override(monkeypatch):
    own = dict(registry._templates())
    monkeypatch.setattr(registry, "_templates", lambda: own)
    template = get_template("mellum").model_copy(update={"name": "mine"})
    register_template(template)
    with pytest.raises(RequestError, match="override=True"):
        register_template(template)
    register_template(changed := template.model_copy(update={"detect": False}), override=True)
    assert (template_names()[-1], get_template("mine")) == ("mine", changed)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("own.TOML", OWN_TOML), ("own.json", json.dumps(OWN, indent=1))])
def test_a_users_file_as_windows_saves_it(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert registry.resolve_template(str(tmp_path / name)).model_dump(exclude_unset=True) == {**OWN, "name": "own"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({**OWN, "layout": "{prefix}"}, "layout must hold {suffix} exactly once"),
        ({**OWN, "layout": "<gap>{prefix}{suffix}"}, "<gap>, which is not one of hole"),
        ({**OWN, "stop": []}, "stop: Extra inputs"),
        ({**OWN, "format": 2}, "format"),
        ([], "valid dictionary"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "own.json").write_text(json.dumps(content))
    with pytest.raises(RequestError, match=f"own.json: .*{message}"):
        load_template(tmp_path / "own.json")


@pytest.mark.sweep
@pytest.mark.skipif("TRIMTAB_VOCAB" not in os.environ, reason="needs a folder of llama.cpp's ggml-vocab-*.gguf files")
@pytest.mark.parametrize(
    ("vocabulary", "name", "markers", "ends"),
    [
        ("starcoder", "star_coder", [1, 3, 2], {0, 4, 5, 6}),
        ("deepseek-coder", "deepseek_coder", [32013, 32016, 32015, 32017], {32014, 32021}),
        ("llama-spm", None, None, None),
    ],
)
def test_marker_ids_in_real_vocabularies(vocabulary, name, markers, ends):
    from trimtab.local.engines.llamacpp.weights import Weights

    path = Path(os.environ["TRIMTAB_VOCAB"]) / f"ggml-vocab-{vocabulary}.gguf"
    with closing(Weights([path], vocab_only=True)) as weights:
        tokenizer, code = weights.tokenizer, "def f(x):\n    return 'é🦊'"
        assert tokenizer.decode(tokenizer.encode_exactly(code)) == code
        if name is None:
            assert detect_template(tokenizer, vocabulary) is None
            return
        builder, typed = InfillBuilder(get_template(name), tokenizer), code.join(markers_of(name))
        assert detect_template(tokenizer, vocabulary).name == name
        assert builder.build(Infill("", ""), 99).tokens == markers
        assert ends <= set(builder.end_tokens)
        tokens = builder.build(Infill(typed, typed), 999).tokens
        assert [token for token in tokens if token in markers] == markers
        assert tokenizer.decode(tokens).count(typed) == 2
