"""Checkpoints other than a plain Llama, through llama.cpp's own converter. Each conversion takes seconds."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.calls import prefill
from trimtab import ModelError
from trimtab.local.engines.checkpoint import folder_of
from trimtab.local.engines.llamacpp import converter


@pytest.fixture
def written(tmp_path, import_cache):
    """A tiny network with a real tokenizer, since the converter knows those by their output."""

    def write(kind, **settings):
        folder = tmp_path / kind
        tiny.write_network(folder, kind, **tiny.SIZES | {"vocab_size": 49_152} | settings)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(folder_of(SMOL, lambda *_: None) / name, folder / name)
        return folder

    return write


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_another_family_keeps_its_logits_tokens_template_and_settings(written, opened, monkeypatch):
    folder = written("granite", residual_multiplier=0.5, logits_scaling=2.0)
    edit(folder / "generation_config.json", eos_token_id=[2, 9], top_k=7, do_sample=True)
    ours, theirs = opened(folder, dtype="float32"), opened(folder, engine="transformers")
    assert (ours.name, ours.runtime.repeatability) == ("llamacpp", "portable")
    np.testing.assert_allclose(*(prefill(each, 0, 0, tiny.tokens(20)) for each in (ours, theirs)), atol=0.01)
    assert (ours.tokenizer.end_tokens, ours.tokenizer.bos) == (theirs.tokenizer.end_tokens, theirs.tokenizer.bos)
    assert ours.info.chat_template == theirs.info.chat_template
    assert (ours.info.generation_config, ours.info.sampling) == (theirs.info.generation_config, {})

    monkeypatch.setattr(converter, "find_spec", lambda name: None)
    assert opened(folder, dtype="float32").info.files == ours.info.files  # The cached file needs no PyTorch.


def test_a_setting_that_the_converter_passes_over_is_caught_and_only_once(written, opened, monkeypatch):
    folder = written("llama", hidden_act="tanh")
    with pytest.raises(ModelError, match="its logits are not the checkpoint's"):
        opened(folder, engine="llamacpp")
    monkeypatch.setattr(converter.subprocess, "Popen", None)
    with pytest.raises(ModelError, match="its logits are not the checkpoint's"):
        opened(folder, engine="llamacpp")


@pytest.mark.parametrize("kind", ["mixtral", "mamba"])
def test_a_checkpoint_larger_than_the_memory_gives_the_same_logits_to_compare(tmp_path, monkeypatch, kind):
    from trimtab.local.engines.llamacpp import logit_check

    tiny.write_network(tmp_path / kind, kind, **tiny.SIZES)
    in_memory = logit_check.logits_of_checkpoint(tmp_path / kind, [3, 4, 5], tmp_path / "scratch")
    monkeypatch.setattr(logit_check, "free_memory", lambda: 1000)
    by_layer = logit_check.logits_of_checkpoint(tmp_path / kind, [3, 4, 5], tmp_path / "scratch")
    np.testing.assert_allclose(by_layer.detach(), in_memory.detach(), atol=1e-5)
    assert any(tmp_path.glob("scratch/*")) == (kind == "mixtral")


@pytest.mark.sweep
@pytest.mark.parametrize("is_trained", [True, False])
def test_what_transformers_cannot_run_must_predict_prose_and_is_named(written, tmp_path, opened, caplog, is_trained):
    folder = shutil.copytree(folder_of(SMOL, lambda *_: None), tmp_path / "smol") if is_trained else written("llama")
    edit(folder / "config.json", hidden_act="unheard_of")  # The converter passes over it.
    if is_trained:
        opened(folder, engine="llamacpp")
        assert "not compared with transformers, which cannot run it" in caplog.text
    else:
        with pytest.raises(ModelError, match="no better than chance"):
            opened(folder, engine="llamacpp")


def test_a_checkpoints_own_code_does_not_run_though_the_converter_trusts_it(written, tmp_path, opened, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = written("glm4", head_dim=16)
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"open({str(ran)!r}, 'w').close()\nfrom transformers import GPT2Tokenizer\nclass Own(GPT2Tokenizer): pass\n"
    )
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    with pytest.raises(ModelError, match=r"KeyError: '<\|user\|>'"):  # So it went past loading GLM's tokenizer.
        opened(folder, engine="llamacpp")
    assert not ran.exists()


@pytest.mark.parametrize("settings", [{"architectures": ["BertForMaskedLM"]}, {"is_encoder_decoder": True}])
def test_what_generates_no_text_is_not_converted(tmp_path, import_cache, opened, settings):
    folder = tiny.write_llama(tmp_path, **{"architectures": ["T5ForConditionalGeneration"]} | settings)
    with pytest.raises(ModelError, match="not a causal language model"):
        opened(folder, engine="llamacpp")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"echo No space left on device; exit {converter.CANNOT_WRITE}", "cannot write.*No space left"),
        ("kill -KILL $$", "was killed, perhaps for lack of memory"),
        ("kill -ABRT $$", "its converter ended with -6"),
    ],
)
def test_a_passing_fault_is_named_and_leaves_nothing(tmp_path, import_cache, opened, monkeypatch, script, message):
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start(["sh", "-c", script], cwd=tmp_path, **options))
    with pytest.raises(ModelError, match=message):
        opened(tiny.write_llama(tmp_path / "biased", attention_bias=True), engine="llamacpp")
    assert [path.suffix for path in import_cache.glob("*.*")] == [".lock"]
